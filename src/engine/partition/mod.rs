//! A model laid out over pipeline stages. It holds no tensor, and is the same on every rank.

mod layer_schedule;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use tch::Tensor;

pub use self::layer_schedule::{LayerOp, LayerSchedule, Unit, UnitUse, layer_schedule};
use super::nn::{
    Data, Definition, Forward, LayerSpec, Loss, Model, Pass, Role, Run, Tree, Watcher, Weights,
};
use crate::config::Config;
use crate::error::Failure;
use crate::plan::shards::{Entry, ShardPlan};
use crate::plan::stages::partition;
use crate::protocol::ModuleInfo;

pub struct Partition {
    pub tree: Tree,
    pub layers: Vec<Layer>,
    /// The layers of each stage.
    pub stages: Vec<Range<usize>>,
    /// The stages that run each node, or something below it.
    pub node_stages: Vec<Vec<u32>>,
    pub loss: Loss,
    forwards: Vec<Option<Forward>>,
}

/// The smallest part of a model by which stages are cut, weights gathered and backward run.
pub struct Layer {
    /// The outermost modules that the layer calls. The first gives the layer its name.
    pub uses: Vec<usize>,
    /// The module that the layer's outermost operations are attributed to.
    pub scope: usize,
    /// Whether `model.recompute` applies to this layer.
    pub is_block: bool,
    glue: Option<Definition>,
    cost: u64,
}

impl Partition {
    pub fn new(model: Model, config: &Config) -> Result<(Self, Data), Failure> {
        let (tree, forwards) = model.root.flatten()?;
        let layers = match model.layers {
            Some(specs) => specs.into_iter().map(|spec| resolve(&tree, spec)).collect(),
            None => outermost_forwards(&tree)?,
        };
        let stages = cut(&tree, &layers, config)?;
        let mut node_stages = vec![Vec::new(); tree.nodes.len()];
        for (stage, range) in (0..).zip(&stages) {
            for &used in layers[range.clone()].iter().flat_map(|layer| &layer.uses) {
                for node in tree.lineage(used).chain(tree.subtree(used)) {
                    if node_stages[node].last() != Some(&stage) {
                        node_stages[node].push(stage);
                    }
                }
            }
        }
        node_stages.iter_mut().filter(|stages| stages.is_empty()).for_each(|stages| stages.push(0));
        Ok((Self { tree, layers, stages, node_stages, loss: model.loss, forwards }, model.data))
    }

    pub fn run_layer(
        &self,
        layer: usize,
        inputs: &[Tensor],
        weights: &dyn Weights,
        watcher: Option<&dyn Watcher>,
        pass: Pass,
    ) -> Vec<Tensor> {
        let run = Run { tree: &self.tree, forwards: &self.forwards, weights, watcher, pass };
        match &self.layers[layer] {
            Layer { glue: Some(glue), scope, .. } => run.apply(*scope, glue, inputs),
            Layer { scope, .. } => run.call(*scope, inputs),
        }
    }

    /// The forward function of a built-in module.
    pub fn definition_of(&self, node: usize) -> &Definition {
        let Some(Forward::Ops(definition)) = &self.forwards[node] else {
            unreachable!("a built-in model calls only built-in modules")
        };
        definition
    }

    /// What a built-in model's layer runs, and as which module.
    pub fn definition_of_layer(&self, layer: usize) -> (usize, &Definition) {
        let Layer { glue, scope, .. } = &self.layers[layer];
        (*scope, glue.as_ref().unwrap_or_else(|| self.definition_of(*scope)))
    }

    pub fn path(&self, node: usize) -> &str {
        &self.tree.nodes[node].path
    }

    /// The plan that the config asks for.
    pub fn shard_plan(&self, config: &Config) -> Result<ShardPlan, Failure> {
        let selected = |key, patterns: &[String]| -> Result<BTreeSet<usize>, Failure> {
            let select = |pattern: &String| self.tree.select_parameters(pattern);
            let found: Result<Vec<_>, _> = patterns.iter().map(select).collect();
            Ok(found.map_err(|error| config.error(key, error))?.into_iter().flatten().collect())
        };
        let frozen = selected("model.freeze", &config.model.freeze)?;
        let undecayed = selected("optimizer.no_decay", &config.optimizer.no_decay)?;
        let entries = self.tree.parameters.iter().enumerate().map(|(id, parameter)| {
            let stages = parameter.nodes.iter().flat_map(|&node| &self.node_stages[node]);
            Entry {
                elements: parameter.elements(),
                stages: stages.copied().collect::<BTreeSet<_>>().into_iter().collect(),
                trainable: parameter.role.may_train() && !frozen.contains(&id),
                decays: !undecayed.contains(&id),
            }
        });
        let parts = if config.parallel.zero > 0 { config.parallel.data } else { 1 };
        let plan = ShardPlan { parts, entries: entries.collect() };
        match plan.trainable_elements() {
            1.. => Ok(plan),
            0 if frozen.is_empty() => {
                Err(Failure::usage("the model has no parameter; add one with `Module::param`"))
            }
            0 => Err(config.error("model.freeze", "every parameter is frozen; leave one to train")),
        }
    }

    /// The units of one stage, in the order of their first use.
    pub fn units(&self, plan: &ShardPlan, stage: u32) -> Vec<Unit> {
        let role = |id: usize| self.tree.parameters[id].role;
        let held =
            |&id: &usize| plan.entries[id].stages.contains(&stage) && role(id) != Role::Buffer;
        let mut users: BTreeMap<_, _> =
            (0..plan.entries.len()).filter(held).map(|id| (id, Vec::new())).collect();
        for layer in self.stages[stage as usize].clone() {
            for &used in &self.layers[layer].uses {
                for id in self.tree.parameters_below(used) {
                    users.entry(id).or_default().push((layer, used));
                }
            }
        }
        let mut units = BTreeMap::<_, Vec<_>>::new();
        for (id, users) in users {
            // An adapter is kept apart, or its update would send the base's weights round too.
            units.entry((users, role(id))).or_default().push(id);
        }
        units.into_iter().map(|((users, _), parameters)| Unit { parameters, users }).collect()
    }

    /// Backward runs from the last layer down to this one. It follows from the plan and never
    /// from values, so all ranks expect the same messages.
    pub fn first_backward_layer(&self, plan: &ShardPlan) -> usize {
        let trains = |&used: &usize| {
            self.tree.parameters_below(used).into_iter().any(|id| plan.entries[id].trainable)
        };
        let first = self.layers.iter().position(|layer| layer.uses.iter().any(trains));
        first.unwrap_or(self.layers.len())
    }

    pub fn module_infos(&self, plan: &ShardPlan) -> Vec<ModuleInfo> {
        let info = |id: usize| {
            let node = &self.tree.nodes[id];
            let below = self.tree.parameters_below(id);
            let entries = || below.iter().map(|&parameter| &plan.entries[parameter]);
            ModuleInfo {
                path: node.path.clone(),
                type_name: node.type_name.clone(),
                params: entries().map(|entry| entry.elements).sum(),
                trainable: entries().filter(|it| it.trainable).map(|it| it.elements).sum(),
                shared: node.shared,
                tied: node.tied,
                compiled: false,
                stages: self.node_stages[id].clone(),
            }
        };
        (0..self.tree.nodes.len()).map(info).collect()
    }
}

fn resolve(tree: &Tree, spec: LayerSpec) -> Layer {
    let find = |path: &str| tree.find(0, path).expect("a built-in model names its own modules");
    let uses: Vec<_> = spec.uses.iter().map(|path| find(path)).collect();
    let (scope, glue) =
        spec.glue.map_or((uses[0], None), |(scope, glue)| (find(scope), Some(glue)));
    Layer { uses, scope, is_block: glue.is_none(), glue, cost: spec.cost }
}

/// Makes a layer of each outermost module that has a forward. Parameter counts stand in for costs.
fn outermost_forwards(tree: &Tree) -> Result<Vec<Layer>, Failure> {
    let (mut layers, mut node) = (Vec::new(), 0);
    while node < tree.nodes.len() {
        if !tree.nodes[node].has_forward {
            node += 1;
            continue;
        }
        let below = tree.parameters_below(node).into_iter();
        let cost = 1 + below.map(|id| tree.parameters[id].elements()).sum::<u64>();
        layers.push(Layer { uses: vec![node], scope: node, is_block: true, glue: None, cost });
        node = tree.subtree(node).end;
    }
    let Some(last) = layers.last_mut() else {
        return Err(Failure::usage(
            "no module has a forward function; set one with `Module::forward`",
        ));
    };
    last.is_block = false;
    Ok(layers)
}

/// Cuts the layers into stages. The config has checked that `parallel.split` has the right length.
fn cut(tree: &Tree, layers: &[Layer], config: &Config) -> Result<Vec<Range<usize>>, Failure> {
    let (stages, split) = (config.parallel.pipeline as usize, &config.parallel.split);
    let name = |layer: &Layer| tree.nodes[layer.uses[0]].path.as_str();
    let costs: Vec<_> = layers.iter().map(|layer| layer.cost).collect();
    let Some(balanced) = partition(&costs, stages) else {
        let (count, first, last) =
            (layers.len(), name(&layers[0]), name(&layers[layers.len() - 1]));
        let problem = format!(
            "{stages} stages are more than the model's {count} layers (`{first}` to `{last}`); use at most {count}"
        );
        return Err(config.error("parallel.pipeline", problem));
    };
    if split.is_empty() {
        return Ok(balanced);
    }
    let refuse = |problem: String| {
        let example: Vec<_> =
            balanced[1..].iter().map(|range| name(&layers[range.start])).collect();
        config.error("parallel.split", format!("{problem}; the balanced split is {example:?}"))
    };
    let mut edges = vec![0];
    for path in split {
        let named = |layer: &Layer| layer.uses.iter().any(|&used| tree.nodes[used].path == *path);
        match layers.iter().position(named) {
            Some(edge) if Some(&edge) > edges.last() => edges.push(edge),
            Some(_) => return Err(refuse(format!("`{path}` leaves the stage before it empty"))),
            None => return Err(refuse(format!("`{path}` is not a layer"))),
        }
    }
    edges.push(layers.len());
    Ok(edges.windows(2).map(|pair| pair[0]..pair[1]).collect())
}
