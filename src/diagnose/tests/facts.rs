use serde_json::{Value, json};

use crate::profile::synthetic::{Job, MS};
use crate::protocol::Event;

fn send(job: &mut Job, rank: u32, fact: &Value) {
    job.at_ns += MS;
    job.send(rank, Event::Fact(serde_json::from_value(fact.clone()).unwrap()));
}

fn skipped(step: u64, module: &str) -> Value {
    let origin = json!({"module": module, "backward": true, "micro_batch": 2});
    json!({"skipped_step": {"step": step, "has_labels": true, "origin": origin}})
}

#[test]
fn each_fact_gives_its_finding() {
    let hook = json!({
        "kind": "forward", "module": "", "owner": "foreign", "function": "f", "source": "a.py:3"
    });
    let idle = json!({"module": "h.0", "parameters": ["h.0.a", "h.0.b"], "steps": 3});
    for (fact, subject, message) in [
        (
            skipped(4, "h.1"),
            ("non_finite", Some("h.1"), Some(1)),
            "Step 4 was skipped: the first non-finite value came from the backward pass of h.1, on \
             rank 1, in micro-batch 2.",
        ),
        (
            json!({"skipped_step": {"step": 4, "has_labels": false}}),
            ("non_finite", None, None),
            "Step 4 was skipped: it has no label to learn from.",
        ),
        (
            json!({"non_finite_loss": {"step": 4, "loss": "-Infinity", "module": ""}}),
            ("non_finite", Some(""), Some(1)),
            "the loss of step 4 is -Infinity; the first non-finite output is that of `the model`",
        ),
        (
            json!({"idle_parameters": {"tensors": 5, "modules": [idle]}}),
            ("no_gradient", Some("h.0"), Some(1)),
            "No gradient has reached h.0.a, h.0.b for 3 steps or more, though trainable (5 such \
             tensors in all).",
        ),
        (
            json!({"checkpoint": {"step": 4, "error": "no room"}}),
            ("checkpoint_failed", None, None),
            "Step 4 was not saved: no room. The earlier checkpoints are whole.",
        ),
        (
            json!({"duplicate_hooks": [{"hook": hook, "count": 3}]}),
            ("duplicate_hook", Some(""), None),
            "`f` (a.py:3) is registered 3 times as a forward hook of the model",
        ),
        (
            json!({"growing_hooks": [{"hook": hook, "count": 8, "first_count": 1}]}),
            ("hook_growth", Some(""), None),
            "the forward hooks of the model keep growing, from 1 to 8 so far; the newest is `f` \
             (a.py:3)",
        ),
        (
            json!({"lost_zero_hooks": {"hooks": 4, "modules": 2, "first_module": "h.0"}}),
            ("zero_hooks_lost", Some("h.0"), None),
            "4 of ZeRO-3's hooks have vanished from 2 of the modules, first from `h.0`",
        ),
        (json!({"agent_off": {"reason": "a bug"}}), ("agent_off", None, Some(1)), "a bug"),
    ] {
        let mut job = Job::new(1, 2);
        send(&mut job, 1, &fact);
        let [finding] = &job.profile.findings()[..] else { panic!("{fact}") };
        assert_eq!((finding.subject(), &*finding.message), (subject, message));
    }
}

#[test]
fn ranks_that_agree_give_one_finding_until_the_last_of_them_recovers() {
    let lost =
        |first| json!({"lost_zero_hooks": {"hooks": 1, "modules": 1, "first_module": first}});
    let mut job = Job::new(1, 2);
    for (rank, first, count) in [(0, Some("h"), 1), (1, Some("h"), 1), (0, None, 1), (1, None, 0)] {
        send(&mut job, rank, &lost(first));
        assert_eq!(job.profile.findings().len(), count);
    }
}

#[test]
fn of_many_places_the_earliest_stay_and_get_fresh_figures() {
    let mut job = Job::new(1, 2);
    (0..100).for_each(|n| send(&mut job, 1 - n % 2, &skipped(n.into(), &format!("h.{n}"))));
    send(&mut job, 1, &skipped(500, "h.0"));
    let findings = job.profile.findings();
    let modules = findings.iter().map(|finding| finding.module.clone().unwrap());
    assert!(modules.eq((0..32).map(|n| format!("h.{n}"))));
    assert!(findings[0].message.starts_with("Step 500 ") && job.profile.facts().len() == 64);
}
