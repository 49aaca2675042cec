//! Keys that dstop has no setting for: refused if they would change the run, else named in a note.

use std::collections::BTreeSet;

use serde_json::Value;

use super::document::Entry;
use crate::config::{keys, value};
use crate::error::Failure;

/// Keys that only tune speed, logging or saving. Each also covers the keys below it.
const HARMLESS: &str = "
    steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers comms_logger
    tensorboard wandb comet csv_monitor checkpoint nebula datastates aio compile hybrid_engine
    pipeline activation_checkpointing prescale_gradients gradient_predivide_factor sparse_gradients
    disable_allgather disable_python_gc graph_harvesting dataloader_drop_last vocabulary_size
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer managed_gradient_accumulation
    use_data_before_expert_parallelism allgather_size bf16 bfloat16 torch_autocast
    flops_profiler.top_modules flops_profiler.detailed flops_profiler.recompute_fwd_factor
    optimizer.legacy_fusion optimizer.params.torch_adam optimizer.params.foreach
    optimizer.params.fused optimizer.params.set_grad_none optimizer.params.fp32_optimizer_states";

/// Harmless keys below `zero_optimization`, with or without the prefix `stage3_`.
const HARMLESS_IN_ZERO: &str = "
    contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
    allgather_partitions allgather_bucket_size allgather_sequential overlap_comm compute_grad_norm
    retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint sub_group_size
    cpu_offload_use_pin_memory prefetch_bucket_size param_persistence_threshold leaf_module
    model_persistence_threshold max_live_parameters max_reuse_distance module_granularity_threshold
    gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save legacy_stage1
    use_all_reduce_for_fetch_params ignore_unused_parameters round_robin_gradients
    parameter_alignment memory_efficient_linear pipeline_loading_checkpoint override_module_apply
    log_trace_cache_warnings enable_sanity_checks mics_hierarchical_params_gather";

const OFFLOAD: &str =
    "offloading is not implemented; remove it, and see what fits with `dstop plan`";
const ABSENT: &str = "this changes the training and is not implemented; remove it";

/// Keys that are refused unless switched off, each group with its error message.
const REFUSED: [(&str, &str); 4] = [
    ("fp16 amp", "fp16 is not implemented; switch it off, and use bf16 or fp32"),
    (
        "zero_optimization.offload_optimizer zero_optimization.offload_param
        zero_optimization.cpu_offload zero_optimization.cpu_offload_param
        zero_optimization.cpu_offload_params activation_checkpointing.cpu_checkpointing
        zero_optimization.zenflow zero_optimization.reflow",
        OFFLOAD,
    ),
    (
        "compression_training curriculum_learning data_efficiency progressive_layer_drop
        quantize_training weight_quantization sparse_attention eigenvalue elasticity autotuning
        expert_parallel zero_optimization.zero_quantized_weights
        zero_optimization.zero_quantized_nontrainable_weights
        zero_optimization.zero_quantized_gradients optimizer.params.amsgrad
        optimizer.params.nesterov optimizer.params.dampening optimizer.params.maximize
        bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states",
        ABSENT,
    ),
    ("optimizer.params.max_grad_norm", "DeepSpeed refuses it too; set gradient_clipping instead"),
];

/// Keys that are accepted only at the value that turns their feature off.
const NEUTRAL: [(&str, &str); 8] = [
    ("gradient_allreduce_op", "mean"),
    ("sequence_parallel_size", "1"),
    ("tensor_parallel.autotp_size", "1"),
    ("tensor_parallel.tp.tp_size", "1"),
    ("zero_optimization.zero_hpz_partition_size", "1"),
    ("zero_optimization.mics_shard_size", "-1"),
    ("optimizer.params.bias_correction", "true"),
    ("scheduler.params.last_batch_iteration", "-1"),
];

/// Keys that make DeepSpeed communicate or accumulate in narrower types, which dstop does not.
const ROUNDING: &str = "communication_data_type seq_parallel_communication_data_type data_types";

/// Checks the unread keys, and returns notes. `read` holds the keys that dstop looked for.
pub fn judge(entries: &[Entry], read: &[String], file: &str) -> Result<Vec<String>, Failure> {
    let idle: BTreeSet<_> = entries.iter().filter_map(switched_off_section).collect();
    let (mut passed, mut rounding, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
    for entry in entries {
        let key = entry.key.as_str();
        if key.match_indices('.').any(|(end, _)| idle.contains(&key[..end])) || is_comment(key) {
            continue;
        }
        let in_zero = key.strip_prefix("zero_optimization.").unwrap_or_default();
        if let Some((_, problem)) = REFUSED.iter().find(|(keys, _)| lists(keys, key)) {
            let switch = key.rsplit_once('.').map(|(section, _)| section).and_then(|section| {
                let names = ["enabled", "device"].map(|name| format!("{section}.{name}"));
                entries.iter().find(|entry| names.contains(&entry.key))
            });
            // These sections are off unless their switch is set.
            let needs_switch = lists("fp16 amp", key) || in_zero.starts_with("offload_");
            if !is_off(entry) && (switch.is_some() || !needs_switch || !key.contains('.')) {
                return Err(switch.filter(|_| needs_switch).unwrap_or(entry).error(problem));
            }
        } else if let Some((_, neutral)) = NEUTRAL.iter().find(|(name, _)| *name == key) {
            let given = entry.value.to_string().to_lowercase();
            let unset = entry.is_auto() || (entry.value == 0 && key.ends_with("size"));
            if given.trim_matches('"') != *neutral && !unset {
                return Err(entry.error(format!("only {neutral} is implemented; remove it")));
            }
        } else if lists(ROUNDING, key) {
            rounding.push(key);
        } else if lists(HARMLESS, key)
            || lists(HARMLESS_IN_ZERO, in_zero.trim_start_matches("stage3_"))
        {
            passed.push(key);
        } else {
            refuse_slip(entry, read)?;
            unknown.push(key);
        }
    }
    let note = |keys: Vec<&str>, why: &str| {
        let more = if keys.len() > 40 { ", …" } else { "" };
        let shown: Vec<_> = keys.into_iter().take(40).collect();
        (!shown.is_empty()).then(|| format!("{file}: {why}: {}{more}", shown.join(", ")))
    };
    let notes = [
        note(passed, "passed over, as they change no result"),
        note(rounding, "passed over, as gradients are summed and sent in fp32"),
        note(unknown, "passed over, as dstop does not know them"),
    ];
    Ok(notes.into_iter().flatten().collect())
}

fn lists(list: &str, key: &str) -> bool {
    list.split_whitespace().any(|listed| {
        key.strip_prefix(listed).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    })
}

/// Strict JSON has no comments, so people write them as keys.
fn is_comment(key: &str) -> bool {
    key.split('.').any(|part| part.starts_with(['_', '#', '/']) || part == "comment")
}

fn is_off(entry: &Entry) -> bool {
    entry.is_auto()
        || value::flag(&entry.value) == Ok(false)
        || value::number(&entry.value) == Ok(0.0)
        || matches!(&entry.value, Value::String(text) if text.eq_ignore_ascii_case("none"))
}

fn switched_off_section(entry: &Entry) -> Option<&str> {
    let (section, name) = entry.key.rsplit_once('.')?;
    (["enabled", "device"].contains(&name) && is_off(entry)).then_some(section)
}

/// Refuses a likely misspelling of a known key, and any unknown optimizer or scheduler key.
fn refuse_slip(entry: &Entry, read: &[String]) -> Result<(), Failure> {
    let key = &entry.key;
    let listed = REFUSED.iter().flat_map(|(keys, _)| keys.split_whitespace());
    let known: Vec<_> = read.iter().map(String::as_str).chain(listed).collect();
    let top = |key: &'_ str| key.split('.').next().unwrap_or_default().to_owned();
    let tops: Vec<_> = known.iter().map(|key| top(key)).collect();
    let own_top = top(key);
    let near = match tops.contains(&own_top) {
        true => keys::nearest(key, known),
        false => keys::nearest(&own_top, tops.iter().map(String::as_str)),
    };
    let close = |near: &&str| [key, &own_top].iter().any(|it| strsim::osa_distance(it, near) <= 2);
    match near.filter(close) {
        Some(near) => Err(entry.error(format!("unknown key; did you mean `{near}`?"))),
        None if lists("optimizer scheduler", key) => {
            Err(entry.error("is no setting of this optimizer or scheduler; remove it"))
        }
        None => Ok(()),
    }
}
