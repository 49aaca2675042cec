//! Parses a source's lines. A sample's three lists are most of what hundreds of ranks send, and
//! matching the usual text of their items is several times quicker than serde, which reads the rest.

use serde::de::DeserializeOwned;

use crate::protocol::{Event, HookCost, ModuleSample, Passes, Phase, Span};

pub fn parse(line: &str) -> serde_json::Result<Event> {
    report(line).map_or_else(|| serde_json::from_str(line), Ok)
}

fn report(line: &str) -> Option<Event> {
    let start = line.strip_prefix(r#"{"report":"#).and_then(|_| line.find(r#","spans":["#))?;
    let mut text = Text(&line[start..]);
    let spans = text.list(r#","spans":["#, Text::span)?;
    let modules = text.list(r#","modules":["#, Text::module)?;
    let hooks = text.list(r#","hooks":["#, |text| text.hook_cost().map(Some))?;
    let rest = serde_json::from_str(&[&line[..start], text.0].concat());
    let Ok(Event::Report(mut report)) = rest else { return None };
    let sample = report.sample.as_mut()?;
    (sample.spans, sample.modules, sample.hooks) = (spans, modules, hooks);
    Some(Event::Report(report))
}

/// What is left of a line.
struct Text<'a>(&'a str);

impl Text<'_> {
    fn skip(&mut self, literal: &str) -> Option<()> {
        self.0.strip_prefix(literal).map(|rest| self.0 = rest)
    }

    /// Takes `before` and a whole number, or else nothing. Inlined, it compares without a call.
    #[inline(always)]
    fn number<T: TryFrom<u64>>(&mut self, before: &str) -> Option<T> {
        let rest = self.0.strip_prefix(before)?;
        // Up to 19 digits cannot overflow.
        let digits = rest.bytes().take(19).take_while(u8::is_ascii_digit);
        let (length, value) =
            digits.fold((0, 0), |(n, sum), it| (n + 1, sum * 10 + u64::from(it - b'0')));
        let value = value.try_into().ok().filter(|_| length > 0)?;
        self.0 = &rest[length..];
        Some(value)
    }

    /// An item that is not `usual`, such as a module with numerics, goes through serde.
    fn list<T: DeserializeOwned>(
        &mut self,
        opening: &str,
        usual: impl Fn(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        self.skip(opening)?;
        let mut list = Vec::with_capacity(32);
        while self.skip("]").is_none() {
            self.0 = if list.is_empty() { self.0 } else { self.0.strip_prefix(',')? };
            let start = self.0;
            list.push(usual(self).or_else(|| {
                let mut values = serde_json::Deserializer::from_str(start).into_iter();
                values.next()?.ok().inspect(|_| self.0 = &start[values.byte_offset()..])
            })?);
        }
        Some(list)
    }

    fn span(&mut self) -> Option<Span> {
        self.skip(r#"{"phase":""#)?;
        let phase = Phase::ALL.into_iter().find(|phase| self.skip(phase.name()).is_some())?;
        let micro_batch = Some(self.number(r#"","micro_batch":"#)?);
        let (start_ns, time_ns) = (self.number(r#","start_ns":"#)?, self.number(r#","time_ns":"#)?);
        self.skip("}").map(|()| Span { phase, micro_batch, start_ns, time_ns })
    }

    fn module(&mut self) -> Option<ModuleSample> {
        let (module, calls) = (self.number(r#"{"module":"#)?, self.number(r#","calls":"#));
        // The agent sends the time before the FLOPs, and the engine after them.
        let (time_ns, flops) = (self.passes(r#","time_ns":"#), self.passes(r#","flops":"#));
        let time_ns = time_ns.or_else(|| self.passes(r#","time_ns":"#));
        self.skip("}")?;
        Some(ModuleSample { module, calls, flops, time_ns, ..Default::default() })
    }

    /// Takes `before` and the three passes, or else nothing.
    #[inline(always)]
    fn passes(&mut self, before: &str) -> Option<Passes> {
        let mut text = Text(self.0.strip_prefix(before)?);
        let (forward, backward) = (text.number(r#"{"forward":"#)?, text.number(r#","backward":"#)?);
        let recompute = text.number(r#","recompute":"#)?;
        self.0 = text.0.strip_prefix('}')?;
        Some(Passes { forward, backward, recompute })
    }

    fn hook_cost(&mut self) -> Option<HookCost> {
        let (calls, cost_ns) = (self.number(r#"{"calls":"#)?, self.number(r#","cost_ns":"#)?);
        let step_cost_ns = self.number(r#","step_cost_ns":"#)?;
        self.skip("}").map(|()| HookCost { calls, cost_ns, step_cost_ns })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::protocol::{Memory, Report, Sample};

    fn line() -> impl Strategy<Value = String> {
        let number = || prop_oneof![0..1000u64, any::<u64>()];
        let passes =
            || {
                prop::option::of([number(), number(), number()].prop_map(
                    |[forward, backward, recompute]| Passes { forward, backward, recompute },
                ))
            };
        let span =
            (prop::sample::select(&Phase::ALL[..]), any::<Option<u32>>(), number(), number())
                .prop_map(|(phase, micro_batch, start_ns, time_ns)| Span {
                    phase,
                    micro_batch,
                    start_ns,
                    time_ns,
                });
        let module = (any::<(u32, Option<u64>, bool)>(), passes(), passes()).prop_map(
            |((module, calls, has_memory), flops, time_ns)| {
                let memory = has_memory.then(Memory::default);
                ModuleSample { module, calls, flops, time_ns, memory, ..Default::default() }
            },
        );
        let hook =
            prop::option::of([number(), number(), number()].prop_map(
                |[calls, cost_ns, step_cost_ns]| HookCost { calls, cost_ns, step_cost_ns },
            ));
        use prop::collection::vec;
        (vec(span, 0..4), vec(module, 0..4), vec(hook, 0..4)).prop_map(|(spans, modules, hooks)| {
            let sample = Some(Sample { step: 7, spans, modules, hooks, ..Sample::default() });
            let report = Report { sample, dropped: 2, ..Report::default() };
            serde_json::to_string(&Event::Report(report.into())).unwrap()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_report_takes_the_quick_way_and_reads_as_serde_reads_it(line in line()) {
            prop_assert_eq!(report(&line), Some(serde_json::from_str(&line).unwrap()));
        }

        #[test]
        fn a_damaged_report_loses_nothing_that_serde_reads(
            mut line in line(),
            place: prop::sample::Index,
            damage in r#"[-0-9.e ,:"\[\]{}é]?"#,
        ) {
            let place = place.index(line.len());
            line.replace_range(place..=place, &damage);
            let (ours, serdes) = (parse(&line).ok(), serde_json::from_str(&line).ok());
            prop_assert!(serdes.is_none() || ours == serdes, "{line}");
        }
    }

    #[test]
    fn the_usual_items_need_no_serde() {
        let span = Span { phase: Phase::Idle, micro_batch: Some(1), start_ns: 2, time_ns: 3 };
        let passes = Some(Passes::default());
        let module =
            ModuleSample { calls: Some(1), flops: passes, time_ns: passes, ..Default::default() };
        assert_eq!(Text(&serde_json::to_string(&span).unwrap()).span(), Some(span));
        assert_eq!(Text(&serde_json::to_string(&module).unwrap()).module(), Some(module));
        let cost = HookCost::default();
        assert_eq!(Text(&serde_json::to_string(&cost).unwrap()).hook_cost(), Some(cost));
    }
}
