//! Made-up snapshots that have a figure in every field.

use crate::profile::synthetic::{MS, hook};
use crate::profile::*;
use crate::protocol::*;

const STEP_NS: u64 = 1000 * MS;
/// Name, type, parameters and forward GFLOP of the parts of a block.
const BLOCK: [(&str, &str, u64, u64); 9] = [
    ("", "GPT2Block", 0, 0),
    (".ln_1", "LayerNorm", 1536, 0),
    (".attn", "GPT2Attention", 0, 1),
    (".attn.c_attn", "Conv1D", 1_771_776, 3),
    (".attn.c_proj", "Conv1D", 590_592, 1),
    (".mlp", "GPT2MLP", 0, 0),
    (".mlp.c_fc", "Conv1D", 2_362_368, 4),
    (".mlp.act", "GELU", 0, 0),
    (".mlp.c_proj", "Conv1D", 2_360_064, 4),
];

/// A GPT-2 of four blocks on 2 stages × 2 replicas with ZeRO-3.
pub fn engine() -> Snapshot {
    let (modules, ranks) = (modules(4), Vec::from_iter((0..4).map(rank)));
    let steps: Vec<_> = (1..=412).map(step).collect();
    let mean = |mean| Mean { mean, spread: mean / 50, count: 32 };
    let words = |text: &str| text.split(' ').map(String::from).collect();
    let log = |(rank, text): (Option<u32>, &str)| LogLine {
        at_ns: 45_296_000 * MS,
        rank,
        text: text.into(),
    };
    Snapshot {
        source: Some(Source::Engine),
        run: RunInfo {
            name: Some("tune".into()),
            dir: Some("dstop-runs/tune".into()),
            model: Some("someone/small-gpt2".into()),
            precision: Some("fp32".into()),
            total_steps: Some(2000),
            stages: Some(2),
            replicas: Some(2),
            sharding: Some("ZeRO-3".into()),
            ..RunInfo::default()
        },
        config: Some(serde_json::json!({"train": {"steps": 2000, "seed": 0}, "parallel": {"zero": 3}})),
        origins: [("train.steps", "--steps"), ("train.seed", "default"), ("parallel.zero", "train.toml:9")]
            .map(|(key, origin)| (key.into(), origin.into()))
            .into(),
        versions: [("libtorch".into(), "2.11.0".into())].into(),
        hardware: Hardware { devices: vec!["Some CPU".into()], peak_flops: Some(400e9 as u64), ..Hardware::default() },
        kinds: words("flops time memory numerics"),
        verbs: words("attach detach pause step resume unshard reshard generate freeze unfreeze checkpoint trace stop"),
        state: State::Training,
        step: 412,
        history: steps.iter().map(bucket).collect(),
        steps,
        rates: Rates {
            step_ns: Some(mean(STEP_NS)),
            tokens_per_s: Some(1024.0),
            samples_per_s: Some(8.0),
            flops_per_s: Some(216e9),
            utilisation: Some(0.54),
            hook_share: Some(0.004),
            bubble: Some(0.36),
            ideal_bubble: Some(1.0 / 3.0),
            ..Rates::default()
        },
        phases: ranks[0].phases.iter().map(|(&phase, &time)| (phase, mean(time))).collect(),
        hooks: hooks(&modules),
        findings: vec![Finding {
            kind: "large_bubble".into(),
            module: Some("lm_head".into()),
            rank: Some(1),
            message: "Stages are idle for 36% of the step; with 2 stages and 2 micro-batches the least is 33%.".into(),
            remedy: Some("Lower train.micro_batch.".into()),
            ..Finding::default()
        }],
        log: [(None, "run tune started"), (Some(0), "loaded 4 blocks"), (Some(3), "\x1b[31m注意\x1b[0m")].map(log).into(),
        modules,
        ranks,
        ..Snapshot::default()
    }
}

/// The same run with no finding, whose line would name a module on every view.
pub fn healthy() -> Snapshot {
    Snapshot { findings: Vec::new(), ..engine() }
}

/// A compiled, tensor-parallel Python job with kernels, padding and two parameter groups.
pub fn compiled() -> Snapshot {
    let mut job = crate::profile::synthetic::Job::compiled().profile.snapshot();
    (job.kinds, job.verbs) = (vec!["kernels".into()], vec!["attach".into(), "detach".into()]);
    (job.rates.padding_share, job.rates.utilisation) = (Some(0.25), Some(0.4));
    for step in &mut job.steps {
        (step.lr, step.lrs) = (Some(Real(3e-4)), vec![Real(3e-4), Real(3e-5)]);
    }
    job
}

/// A Python job on a GPU: foreign hooks, and no loss, phases, bytes or control over training.
pub fn python() -> Snapshot {
    let mut job = engine();
    job.source = Some(Source::Python);
    job.run = RunInfo { name: Some("job".into()), ..RunInfo::default() };
    (job.config, job.phases, job.findings) = Default::default();
    job.ranks = vec![RankRow::default()];
    job.kinds.truncate(2);
    job.verbs.truncate(2);
    job.rates = Rates { step_ns: job.rates.step_ns, ..Rates::default() };
    job.steps
        .iter_mut()
        .for_each(|s| *s = Step { step: s.step, time_ns: s.time_ns, ..Step::default() });
    job.modules.iter_mut().for_each(|module| module.memory = None);
    job.hooks.retain(|hook| hook.info.owner == Owner::User);
    let info = HookInfo {
        function: Some("Offload.register.<locals>.pre_forward".into()),
        source: Some("sharding/offload.py:301".into()),
        ..hook("forward_pre", "", Owner::Foreign)
    };
    job.hooks.insert(
        0,
        HookRow { id: u64::MAX, info: info.into(), calls: None, cost_ns: None, share: None },
    );
    let reading = |second: u32| Gpu {
        index: 0,
        name: "Some GPU".into(),
        utilisation_percent: Some(40 + second * 5),
        memory_used: Some(30 << 30),
        memory_total: Some(80 << 30),
        power_mw: None,
        temperature_c: Some(61),
    };
    job.hardware.gpus = (0..12).map(|second| vec![reading(second)]).collect();
    job
}

pub fn module<'a>(snapshot: &'a mut Snapshot, path: &str) -> &'a mut ModuleRow {
    snapshot.modules.iter_mut().find(|module| module.info.path == path).unwrap()
}

/// Each module takes 1 ms of its own forward, 9 ms more for each GFLOP, and twice that backward.
pub fn modules(blocks: usize) -> Vec<ModuleRow> {
    let part = |(path, kind, params, work): (&str, _, _, _), prefix: &str| {
        (format!("{prefix}{path}"), kind, params, work)
    };
    let above = [("", "GPT2LMHeadModel", 0, 0), ("transformer", "GPT2Model", 0, 0)];
    let start = [(".wte", "Embedding", 38_597_376, 0), (".h", "ModuleList", 0, 0)];
    let parts: Vec<_> = (above.map(|p| part(p, "")).into_iter())
        .chain(start.map(|p| part(p, "transformer")))
        .chain(
            (0..blocks).flat_map(|block| BLOCK.map(|p| part(p, &format!("transformer.h.{block}")))),
        )
        .chain([part(("lm_head", "Linear", 38_597_376, 20), "")])
        .collect();
    let row = |(index, (path, kind, _, own_work)): (usize, &(String, &str, u64, u64))| {
        let inside = || parts[index..].iter().take_while(|part| part.0.starts_with(path));
        let (params, work) = inside().fold((0, 0), |sum, part| (sum.0 + part.2, sum.1 + part.3));
        let params = if path.is_empty() { params - 38_597_376 } else { params };
        let passes = |forward| Some(Passes { forward, backward: 2 * forward, recompute: 0 });
        let (flops, time) = (work * 1_000_000_000, (inside().count() as u64 + 9 * work) * MS);
        let op = |name: &str, pass, times: u64| Op {
            name: name.into(),
            pass,
            calls: 4 * times,
            flops: Some(own_work * times * 1_000_000_000),
            time_ns: Some(own_work * times * 9 * MS),
        };
        let ops = [op("aten::addmm", Pass::Forward, 1), op("aten::mm", Pass::Backward, 2)];
        let (path, type_name, tied) = (path.clone(), kind.to_string(), params == 38_597_376);
        let shared = *kind == "GELU";
        ModuleRow {
            lower_bound: false,
            estimated: false,
            expert_tokens: Vec::new(),
            info: ModuleInfo {
                path,
                type_name,
                params,
                trainable: params,
                tied,
                shared,
                ..ModuleInfo::default()
            }
            .into(),
            calls: Some(4),
            flops: passes(flops),
            time_ns: passes(time),
            recent_time_ns: (0..32).map(|sample| 3 * time * (98 + sample * 7 % 5) / 100).collect(),
            memory: Some(Memory { activations: time / 8, peak: Some(time / 5) }),
            numerics: None,
            traffic: Some(Traffic { bytes: 8 * params, blocked_ns: 4 * params }),
            inputs: vec!["f32[2, 128, 768]".into()].into(),
            outputs: vec!["f32[2, 128, 768]".into()].into(),
            ops: if *own_work > 0 { ops.to_vec() } else { Vec::new() }.into(),
            ranks: [1, 3]
                .map(|rank| ModuleOnRank {
                    rank,
                    flops: passes(flops / 2),
                    time_ns: passes(time / 2),
                })
                .into(),
        }
    };
    parts.iter().enumerate().map(row).collect()
}

pub fn numerics() -> Box<Numerics> {
    let output = Distribution {
        count: 1000,
        mean: Real(-0.0123),
        std: Real(1.5),
        max_abs: Real(41.0),
        zeros: 20,
        non_finite: 0,
        histogram: vec![0, 0, 0, 0, 0, 0, 1, 3, 9, 40, 150, 400, 300, 70, 7, 0],
    };
    let gradient = Distribution {
        count: 1000,
        non_finite: 1000,
        histogram: vec![0; 16],
        ..Distribution::default()
    };
    let [grad_norm, weight_norm, update_norm] = [f64::NAN, 200.0, 0.1].map(|norm| Some(Real(norm)));
    Numerics { output: Some(output), gradient: Some(gradient), grad_norm, weight_norm, update_norm }
        .into()
}

pub fn hooks(modules: &[ModuleRow]) -> Vec<HookRow> {
    let of_module = |module: &ModuleRow| {
        let unit = matches!(&module.info.type_name[..], "GPT2Block" | "Embedding" | "Linear");
        let kinds = [("flops", Owner::User), ("time", Owner::User), ("gather", Owner::Zero)];
        kinds.map(|(kind, owner)| hook(kind, &module.info.path, owner))[..2 + usize::from(unit)]
            .to_vec()
    };
    let row = |(id, info): (u64, HookInfo)| {
        let cost_ns = (1 + id % 7) * MS;
        HookRow {
            id,
            info: info.into(),
            calls: Some(1648),
            cost_ns: Some(cost_ns),
            share: Some(cost_ns as f64 / 9e10),
        }
    };
    (0..).zip(modules.iter().flat_map(of_module)).map(row).collect()
}

pub fn rank(rank: u32) -> RankRow {
    use Phase::*;
    let stage = rank % 2;
    let work: &[_] = match stage {
        0 => &[
            (Forward, 0, 90),
            (Forward, 1, 90),
            (Idle, 0, 180),
            (Backward, 0, 180),
            (Idle, 1, 90),
            (Backward, 1, 180),
        ],
        _ => &[
            (Idle, 0, 90),
            (Forward, 0, 90),
            (Backward, 0, 180),
            (Forward, 1, 90),
            (Backward, 1, 180),
            (Idle, 1, 180),
        ],
    };
    let alone = |(phase, time)| (phase, None, time);
    let spans = ([(Data, 5), (Gather, 60)].map(alone).into_iter())
        .chain(work.iter().map(|&(phase, micro_batch, time)| (phase, Some(micro_batch), time)))
        .chain([(Reduce, 80), (Optimizer, 40), (Other, 5)].map(alone));
    let mut lane = Lane { step: 412, start_ns: 0, time_ns: 0, spans: Vec::new() };
    let mut phases = std::collections::BTreeMap::new();
    for (phase, micro_batch, time) in spans {
        lane.spans.push(Span { phase, micro_batch, start_ns: lane.time_ns, time_ns: time * MS });
        lane.time_ns += time * MS;
        *phases.entry(phase).or_default() += time * MS;
    }
    let mib = |count: u64| Some((count + 20 * u64::from(stage)) << 20);
    RankRow {
        rank,
        pid: 4000 + rank,
        host: "node".into(),
        coords: RankCoords { pipeline: stage, data: rank / 2, ..RankCoords::default() },
        device: Some(Device {
            uuid: None,
            id: "cpu".into(),
            name: "Some CPU".into(),
            threads: Some(2),
            peak_flops: Some(125e9 as u64),
            peak_origin: Some(PeakOrigin::Measured),
        }),
        plan_hash: None,
        memory: None,
        peak_resident: None,
        bytes: Bytes {
            params: mib(100),
            grads: mib(100),
            optimizer: mib(200),
            activations: mib(70),
            peak: mib(700),
        },
        peak_at: Some(Moment {
            phase: Backward,
            micro_batch: Some(1),
            module: Some("lm_head".into()),
        }),
        phases,
        timeline: Some(lane),
    }
}

fn step(step: u64) -> Step {
    let (wobble, skipped) = ((step * 7919 % 13) as f64 / 13.0, step == 300);
    Step {
        step,
        loss: Some(Real(2.8 + 200.0 / (step as f64 + 80.0) + 0.1 * wobble)),
        grad_norm: Some(Real(if skipped { f64::NAN } else { 1.0 + wobble })),
        lr: Some(Real(3e-4 * (step as f64 / 250.0).min(1.0))),
        skipped,
        time_ns: STEP_NS + (wobble * 4e7) as u64,
        samples: Some(8),
        tokens: Some(1024),
        ..Step::default()
    }
}

fn bucket(step: &Step) -> Bucket {
    let range = |value: Option<Real>| {
        value.filter(|v| v.0.is_finite()).map(|mean| Range { min: mean, mean, max: mean, count: 1 })
    };
    Bucket {
        first_step: step.step,
        steps: 1,
        skipped: step.skipped.into(),
        loss: range(step.loss),
        grad_norm: range(step.grad_norm),
        lr: range(step.lr),
        tokens_per_s: range(Some(Real(1024e9 / step.time_ns as f64))),
        time_ns: range(Some(Real(step.time_ns as f64))),
    }
}
