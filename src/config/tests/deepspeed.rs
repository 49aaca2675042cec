use super::*;

fn merged(deepspeed: &str, sets: &[&str]) -> Result<Config, Failure> {
    from_files(format!("deepspeed = \"ds.json\"\n{LEAST}").as_bytes(), deepspeed, sets)
}

#[test]
fn any_two_batch_figures_give_the_third_and_one_means_no_accumulation() {
    const MICRO: &str = "train_micro_batch_size_per_gpu";
    for (deepspeed, expected) in [
        (format!("train_batch_size: 24, {MICRO}: 3"), (24, 3)),
        ("train_batch_size: 24, gradient_accumulation_steps: 3".into(), (24, 4)),
        (format!("{MICRO}: 3, gradient_accumulation_steps: 5"), (30, 3)),
        ("train_batch_size: 24".into(), (24, 12)),
        (format!("{MICRO}: 3"), (6, 3)),
        (format!("train_batch_size: 24, {MICRO}: \"auto\""), (24, 2)),
        ("gradient_accumulation_steps: 5".into(), (20, 2)),
    ] {
        let train = merged(&format!("{{{deepspeed}}}"), &["parallel.data=2"]).unwrap().train;
        assert_eq!((train.global_batch, train.micro_batch), expected, "{deepspeed}");
    }
    let uneven =
        merged("{train_batch_size: 256, gradient_accumulation_steps: 2}", &["parallel.data=7"]);
    assert!(uneven.unwrap_err().message.ends_with("use 252 or 266"));
}

/// The expected rates were printed by the schedulers of DeepSpeed 0.20.3.
#[test]
fn schedulers_give_the_rates_of_deepspeed() {
    #[rustfmt::skip]
    let cases = [
        ("WarmupLR", "warmup_max_lr: 1, warmup_num_steps: 4", [0.0, 0.0, 0.5, 0.792481, 1.0, 1.0, 1.0, 1.0, 1.0]),
        ("WarmupLR", "warmup_min_lr: 0.1, warmup_num_steps: 1", [0.1, 0.1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]),
        ("WarmupLR", "warmup_max_lr: 1, warmup_num_steps: 4, warmup_type: 'linear'", [0.0, 0.0, 0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 1.0]),
        ("WarmupDecayLR", "warmup_min_lr: 0.1, warmup_max_lr: 1, warmup_num_steps: 3, total_num_steps: 7", [0.1, 0.1, 0.667837, 1.0, 1.0, 0.775, 0.55, 0.325, 0.1]),
        ("WarmupCosineLR", "warmup_min_ratio: 0.2, warmup_num_steps: 3, total_num_steps: 7", [0.0, 0.1, 0.352372, 0.5, 0.426784, 0.250025, 0.073266, 5e-5, 5e-5]),
    ];
    for (kind, params, expected) in cases {
        let text = format!(
            "{{optimizer: {{type: 'SGD', params: {{lr: 0.5}}}}, \
             scheduler: {{type: '{kind}', params: {{{params}}}}}}}"
        );
        let optimizer = merged(&text, &["train.steps=9"]).unwrap().optimizer;
        for (updates, rate) in (0..).zip(expected) {
            assert!((optimizer.lr_at(updates, 9) - rate).abs() < 1e-6, "{params}: {updates}");
        }
    }
}

#[test]
fn adam_is_adamw_and_the_command_line_overrules_the_file() {
    let text = "{\noptimizer: {type: 'Adam'}\ngradient_clipping: 2\nzero_optimization: {stage: 2}}";
    let config = merged(text, &["parallel.zero=3"]).unwrap();
    assert_eq!((config.optimizer.kind, config.parallel.zero), (OptimizerKind::AdamW, 3));
    assert!(config.origins["train.clip"].ends_with("ds.json:3"));
}

#[test]
fn keys_that_tune_speed_share_one_note() {
    let text = "{steps_per_print: 10, zero_optimization: {stage3_max_live_parameters: 1e9}}";
    let notes = merged(text, &[]).unwrap().notes;
    assert_eq!(notes.len(), 1);
    assert!(notes[0].ends_with("steps_per_print, zero_optimization.stage3_max_live_parameters"));
    assert!(merged("{new_thing: {on: true}}", &[]).unwrap().notes[0].ends_with("new_thing.on"));
}

#[test]
fn the_flops_profiler_asks_for_a_table() {
    let table = |params: &str, steps| {
        merged(&format!("{{flops_profiler: {{{params}}}}}"), &[steps]).unwrap().profile.table
    };
    assert_eq!(table("enabled: false, profile_step: 3", "train.steps=9"), None);
    let usual = table("enabled: true, module_depth: -1, output_file: null", "train.steps=9");
    assert_eq!(usual, Some(ModuleTable { step: 2, depth: None, file: None }));
    let params = "enabled: true, profile_step: 20, module_depth: 2, output_file: 'coût.txt'";
    let late = table(params, "train.steps=9").unwrap();
    assert_eq!((late.step, late.depth), (9, Some(2)));
    assert!(late.file.is_some_and(|file| file.is_absolute() && file.ends_with("coût.txt")));
}

#[test]
fn deep_nesting_is_refused() {
    let deep = format!("{{a: {}", "[".repeat(100_000));
    assert!(merged(&deep, &[]).unwrap_err().message.contains("32 levels"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_loads_or_is_refused(at in 0..2000usize, cut in 0..30usize, junk in "[ -~é\n]{0,4}") {
        let mut text = fs::read_to_string(project("tests/configs/valid/deepspeed-auto.json")).unwrap();
        let at = at % (text.len() - cut);
        text.replace_range(at..at + cut, &junk);
        if let Err(failure) = merged(&text, &[]) {
            prop_assert!(failure.code == 2 && failure.message.contains("ds.json"), "{failure}");
        }
    }
}
