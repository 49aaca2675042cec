//! What the text after `/` matches.

use crate::pattern::Pattern;

/// A filter that finds its text anywhere, in any case. With a star, it matches the first text.
pub fn filter_by(filter: &str) -> impl Fn(&[&str]) -> bool {
    let pattern = filter.contains('*').then(|| Pattern::new(filter));
    let holds = |text: &&str| {
        let mut parts = text.as_bytes().windows(filter.len());
        parts.any(|part| part.eq_ignore_ascii_case(filter.as_bytes()))
    };
    move |texts| match &pattern {
        Some(pattern) => pattern.matches(texts[0]),
        None => filter.is_empty() || texts.iter().any(holds),
    }
}
