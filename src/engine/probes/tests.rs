use std::rc::Rc;

use tch::{Device, Kind as Type, Tensor};

use super::{Depth, ParameterNorms, Probes};
use crate::config::{self, HookKind, Workload};
use crate::engine::ffi::autograd;
use crate::engine::ffi::panics::caught;
use crate::engine::nn::{Mode, Model, Module, Pass, Weights};
use crate::engine::partition::Partition;
use crate::protocol::{Bytes, Phase, Sample};

struct NoWeights;

impl Weights for NoWeights {
    fn resident(&self, _: usize) -> Option<&Tensor> {
        None
    }
}

/// The shared module squares a matrix, and so fails unless its input is square.
fn one_module_under_three_parents() -> Rc<Partition> {
    let shared = Module::new("Square").forward(|_, x| x.mm(x));
    let parent = || {
        Module::new("Parent")
            .child("shared", shared.clone())
            .forward(|call, x| call.child("shared", x))
    };
    let root = Module::new("Root").child("a", parent()).child("b", parent()).child("c", parent());
    let config = config::load(None, &[], Workload::Custom).unwrap();
    Rc::new(Partition::new(Model::new(root, |_| Err("no data".into())), &config).unwrap().0)
}

fn step(partition: &Partition, probes: &Probes, columns: i64) -> anyhow::Result<Sample> {
    probes.recorder().begin_step(Depth { sampled: true, ..Depth::default() })?;
    let mut tensors =
        vec![Tensor::zeros([4, columns], (Type::Float, Device::Cpu)).set_requires_grad(true)];
    let pass = Pass { mode: Mode::Training, labels: &[], lengths: &[] };
    let passes = caught(|| {
        for (index, layer) in partition.layers.iter().enumerate() {
            probes.recorder().enter_layer(layer, Phase::Forward, 0);
            tensors = partition.run_layer(index, &tensors, &NoWeights, Some(probes), pass);
        }
        probes.phase(Phase::Backward, Some(0));
        probes.recorder().watch_backward(&tensors).unwrap();
        autograd::backward(&[(&tensors[0], &tensors[0].ones_like())])
    });
    let mut finished = probes.recorder().end_step();
    passes?;
    let any_hook = HookKind::USER.iter().copied().any(|kind| probes.recorder().hooks.any(kind));
    assert!(
        any_hook || finished.timeline.segments.iter().all(|it| it.attribution.module.is_none())
    );
    let no_norms = |_| ParameterNorms::default();
    Ok(probes.recorder().sample(1, &mut finished, Bytes::default(), 1.0, no_norms))
}

#[test]
fn no_hook_on_a_shared_module_goes_stale_in_a_thousand_cycles() {
    let partition = one_module_under_three_parents();
    let probes = Probes::new(partition.clone(), None, Default::default());
    let set = |pattern, attached| {
        for node in partition.tree.select_modules(pattern).unwrap() {
            HookKind::USER
                .iter()
                .copied()
                .for_each(|kind| probes.recorder().hooks.set(node, kind, attached));
        }
        probes.recorder().arm().unwrap();
    };
    for cycle in 0..1000 {
        ["**", "**", "*.shared"].into_iter().for_each(|pattern| set(pattern, true));
        assert_eq!(probes.recorder().hooks.inventory(&partition).len(), 5 * 7);
        if cycle % 7 == 0 {
            step(&partition, &probes, 5).unwrap_err();
        }
        let modules = step(&partition, &probes, 4).unwrap().modules;
        let flops: Vec<_> = modules
            .iter()
            .map(|row| row.flops.map(|flops| (flops.forward, flops.backward)))
            .collect();
        assert_eq!(
            flops,
            [3, 1, 1, 1, 1, 1, 1].map(|products| Some((128 * products, 256 * products)))
        );

        set("**", false);
        assert_eq!(probes.recorder().hooks.inventory(&partition), []);
        let counted = autograd::flop_counter().flops;
        assert_eq!(step(&partition, &probes, 4).unwrap().modules, []);
        assert_eq!(autograd::flop_counter().flops, counted);
    }
}

/// The Python agent passes the same cases.
#[test]
fn operations_have_the_flops_of_the_test_vectors() {
    let cases = include_str!("../../../tests/vectors/flops.json");
    autograd::count_flops(true).unwrap();
    for (name, shapes, expected) in
        serde_json::from_str::<Vec<(&str, Vec<Vec<i64>>, u64)>>(cases).unwrap()
    {
        let ones = |shape: &Vec<i64>| Tensor::ones(shape, (Type::Float, Device::Cpu));
        let (operands, none) = (shapes.iter().map(ones).collect::<Vec<_>>(), None::<&Tensor>);
        let before = autograd::flop_counter().flops;
        drop(match (name, &operands[..]) {
            ("mm", [a, b]) => a.mm(b),
            ("bmm", [a, b]) => a.bmm(b),
            ("mv", [a, b]) => a.mv(b),
            ("dot", [a, b]) => a.dot(b),
            ("addmm", [a, b, c]) => a.addmm(b, c),
            ("baddbmm", [a, b, c]) => a.baddbmm(b, c, 1, 1),
            ("addbmm", [a, b, c]) => a.addbmm(b, c),
            ("addmv", [a, b, c]) => a.addmv(b, c),
            ("addr", [a, b, c]) => a.addr(b, c),
            ("_grouped_mm", [a, b]) => a.internal_grouped_mm(b, none, none, None),
            ("conv2d", [a, b]) => a.conv2d(b, none, 1, 0, 1, 1),
            ("conv_transpose2d", [a, b]) => a.conv_transpose2d(b, none, 1, 0, 0, 1, 1),
            ("scaled_dot_product_attention", [a, b, c]) => {
                Tensor::scaled_dot_product_attention(a, b, c, none, 0.0, false, None, false)
            }
            _ => panic!("no call is written for {name}"),
        });
        assert_eq!(autograd::flop_counter().flops - before, expected, "{name}");
    }
}

#[test]
fn only_the_stored_values_of_a_sparse_operand_count() {
    autograd::count_flops(true).unwrap();
    let options = (Type::Float, Device::Cpu);
    let (diagonal, dense) = (Tensor::eye(8, options), Tensor::ones([8, 3], options));
    for sparse in [diagonal.to_sparse_sparse_dim(2), diagonal.to_sparse_csr(None)] {
        let products: [&dyn Fn() -> Tensor; 3] =
            [&|| sparse.mm(&dense), &|| dense.tr().mm(&sparse), &|| {
                Tensor::internal_sparse_mm(&sparse, &dense)
            }];
        for product in products {
            let before = autograd::flop_counter().flops;
            drop(product());
            assert_eq!(autograd::flop_counter().flops - before, 2 * 8 * 3);
        }
    }
}
