//! The header's figures and the findings, in Prometheus's text format. What is unknown is left out.

use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use crate::profile::Snapshot;

struct Gauges<'a> {
    registry: Registry,
    run: &'a str,
}

impl Gauges<'_> {
    fn add<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        values: impl IntoIterator<Item = ([String; N], f64)>,
    ) {
        let options = Opts::new(format!("dstop_{name}"), help).const_label("run", self.run);
        let gauge = GaugeVec::new(options, &labels).expect("the names are valid");
        values.into_iter().for_each(|(labels, value)| gauge.with_label_values(&labels).set(value));
        self.registry.register(Box::new(gauge)).expect("the names differ");
    }
}

pub fn text(snapshot: &Snapshot) -> String {
    let Snapshot { run, rates, ranks, .. } = snapshot;
    let gauges = Gauges { registry: Registry::new(), run: run.name.as_deref().unwrap_or_default() };
    let (last, seconds) = (snapshot.steps.last(), |ns: u64| ns as f64 / 1e9);
    for (name, help, value) in [
        ("step", "The last step that every rank has completed", Some(snapshot.step as f64)),
        ("total_steps", "The steps that the run is to take", run.total_steps.map(|it| it as f64)),
        (
            "elapsed_seconds",
            "The run's time so far",
            snapshot.time_spent.as_ref().map(|it| seconds(it.total_ns)),
        ),
        ("loss", "The last step's loss", last.and_then(|step| Some(step.loss?.0))),
        ("step_seconds", "The mean time of recent steps", rates.step_ns.map(|it| seconds(it.mean))),
        ("tokens_per_second", "Tokens a second, over all ranks", rates.tokens_per_s),
        ("samples_per_second", "Samples a second, over all ranks", rates.samples_per_s),
        ("hook_ratio", "The share of the step that dstop's hooks take", rates.hook_share),
    ] {
        gauges.add(name, help, [], value.map(|value| ([], value)));
    }
    for (name, help, value) in [
        ("flops_per_second", "Forward and backward FLOP/s", rates.flops_per_s),
        ("utilisation_ratio", "FLOP/s over the hardware's peak", rates.utilisation),
    ] {
        gauges.add(
            name,
            help,
            ["lower_bound"],
            value.map(|it| ([rates.lower_bound.to_string()], it)),
        );
    }
    let state = format!("{:?}", snapshot.state).to_lowercase();
    gauges.add("state", "1 for the run's state", ["state"], [([state], 1.0)]);
    let readings = || ranks.iter().filter_map(|rank| Some(([rank.rank.to_string()], rank.memory?)));
    let resident = readings().filter_map(|(rank, it)| Some((rank, it.resident? as f64)));
    gauges.add("resident_bytes", "A rank's resident memory", ["rank"], resident);
    let allocated =
        readings().filter_map(|(rank, it)| Some((rank, it.allocator?.allocated as f64)));
    gauges.add(
        "gpu_allocated_bytes",
        "The memory of a rank's tensors on its GPU",
        ["rank"],
        allocated,
    );
    let findings = snapshot.findings.iter().filter(|finding| !finding.past);
    gauges.add(
        "findings",
        "How many findings stand now",
        [],
        [([], findings.clone().count() as f64)],
    );
    let labelled = findings.map(|it| {
        let severity = format!("{:?}", it.severity).to_lowercase();
        let labels = [
            Some(it.kind.clone()),
            Some(severity),
            it.rank.map(|it| it.to_string()),
            it.module.clone(),
            it.source.clone(),
        ];
        (labels.map(Option::unwrap_or_default), 1.0)
    });
    let labels = ["kind", "severity", "rank", "module", "source"];
    gauges.add("finding", "1 for each finding that stands now", labels, labelled);
    TextEncoder::new().encode_to_string(&gauges.registry.gather()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use crate::profile::synthetic::Job;
    use crate::protocol::Finding;

    #[test]
    fn figures_are_given_unknown_ones_are_not_and_text_stays_in_its_label() {
        let mut snapshot = Job::new(1, 1).trained(12).snapshot();
        (snapshot.run.name, snapshot.rates.tokens_per_s) = (Some("a".into()), None);
        let module = Some("x\"} 9\nup 1".into());
        snapshot.findings = vec![Finding { kind: "stall".into(), module, ..Finding::default() }];
        let text = super::text(&snapshot);
        assert!(
            text.contains("\ndstop_step{run=\"a\"} 12\n") && !text.contains("tokens"),
            "{text}"
        );
        assert!(text.contains(r#"kind="stall",module="x\"} 9\nup 1""#), "{text}");
    }
}
