//! Puts a LoRA adapter on a built-in model from outside. The model's own weights keep their names,
//! and the factors get those of PEFT.

use std::collections::BTreeSet;

use crate::engine::data::LoraSpec;
use crate::engine::nn::{Init, LayerSpec, Module, Param, Role, Tree};
use crate::error::Failure;

pub fn apply(root: &mut Module, layers: &[LayerSpec], lora: &LoraSpec) -> Result<(), Failure> {
    let (tree, _) = root.flatten()?;
    let (rank, scale, dropout) = (lora.rank, lora.scale(), lora.dropout);
    for id in targets(&tree, layers, &lora.targets)? {
        let node = &tree.nodes[id];
        let (shape, transposed) =
            (&tree.parameters[node.parameters[0]].shape, node.type_name == "Linear");
        let (inputs, outputs) =
            if transposed { (shape[1], shape[0]) } else { (shape[0], shape[1]) };
        let down = factor(&[rank, inputs], Init::Uniform((inputs as f64).sqrt().recip()));
        let up = factor(&[outputs, rank], Init::Constant(0.0));
        root.replace(&node.path, |linear| {
            linear.child("lora_A", down).child("lora_B", up).define(move |ops, x| {
                // The scale is applied where the tensor is narrowest.
                let narrow = ops.scale(&ops.call("lora_A", &ops.dropout(x, dropout)), scale);
                ops.add_to(ops.linear(x, transposed), &ops.call("lora_B", &narrow))
            })
        });
    }
    Ok(())
}

fn factor(shape: &[i64], init: Init) -> Module {
    let module = Module::new("Linear").with("weight", Param::new(shape, init), Role::Adapter);
    module.define(|ops, x| ops.linear(x, true))
}

/// The linear layers of the blocks that match, or all of them if there is no pattern.
fn targets(
    tree: &Tree,
    layers: &[LayerSpec],
    patterns: &[String],
) -> Result<BTreeSet<usize>, Failure> {
    let blocks = layers.iter().filter(|layer| layer.glue.is_none());
    let below =
        blocks.filter_map(|block| tree.find(0, &block.uses[0])).flat_map(|it| tree.subtree(it));
    let linear: BTreeSet<_> =
        below.filter(|&id| matches!(&*tree.nodes[id].type_name, "Linear" | "Conv1D")).collect();
    if patterns.is_empty() {
        return Ok(linear);
    }
    let mut chosen = BTreeSet::new();
    for pattern in patterns {
        // As in PEFT, a name may leave out the path above it.
        let matcher = crate::pattern::Pattern::new(&format!("**.{pattern}"));
        let found: Vec<_> =
            linear.iter().filter(|&&id| matcher.matches(&tree.nodes[id].path)).collect();
        if found.is_empty() {
            let names = linear.iter().filter_map(|&id| tree.nodes[id].path.rsplit('.').next());
            let names = Vec::from_iter(BTreeSet::from_iter(names)).join(", ");
            return Err(Failure::usage(format!(
                "`{pattern}` matches no linear layer of the blocks; those are named {names}"
            )));
        }
        chosen.extend(found);
    }
    Ok(chosen)
}
