//! Patterns over dotted paths: `*` stays within a segment, `**` spans any number of them.

use crate::error::Failure;

pub fn matches(pattern: &str, path: &str) -> bool {
    wildcard(&segments(pattern), &segments(path), &"**", |part, segment| {
        wildcard(part.as_bytes(), segment.as_bytes(), &b'*', u8::eq)
    })
}

/// The indices of the paths that match. No match is an error that offers the nearest path.
pub fn select<'a>(
    pattern: &str,
    noun: &str,
    paths: impl Iterator<Item = &'a str> + Clone,
) -> Result<Vec<usize>, Failure> {
    let found: Vec<_> = paths
        .clone()
        .enumerate()
        .filter(|(_, path)| matches(pattern, path))
        .map(|(i, _)| i)
        .collect();
    if !found.is_empty() {
        return Ok(found);
    }
    let inside = format!("{pattern}.**");
    let remedy = if paths.clone().any(|path| matches(&inside, path)) {
        format!("for everything below it, write `{inside}`")
    } else {
        let nearest =
            paths.filter(|path| !path.is_empty()).min_by_key(|path| distance(pattern, path));
        nearest.map_or("there is none yet".into(), |path| format!("the nearest is `{path}`"))
    };
    Err(Failure::usage(format!("`{pattern}` matches no {noun}; {remedy}")))
}

/// The pattern for a module and everything below it.
pub fn subtree(path: &str) -> String {
    if path.is_empty() { "**".into() } else { format!("{path}.**") }
}

/// A path that ends in the pattern is the likeliest: people leave the prefix out.
fn distance(pattern: &str, path: &str) -> usize {
    let pattern: String = pattern.chars().take(200).collect();
    if matches(&format!("**.{pattern}"), path) { 0 } else { strsim::levenshtein(&pattern, path) }
}

fn segments(text: &str) -> Vec<&str> {
    if text.is_empty() { Vec::new() } else { text.split('.').collect() }
}

/// Backtracks to the last star only, so no pattern takes more than quadratic time.
fn wildcard<T: PartialEq>(
    pattern: &[T],
    text: &[T],
    star: &T,
    same: impl Fn(&T, &T) -> bool,
) -> bool {
    let (mut p, mut t) = (0, 0);
    let mut last_star = None;
    while t < text.len() {
        match pattern.get(p) {
            Some(part) if part == star => {
                p += 1;
                last_star = Some((p, t));
            }
            Some(part) if same(part, &text[t]) => (p, t) = (p + 1, t + 1),
            _ => {
                let Some((after, start)) = last_star else { return false };
                (p, t) = (after, start + 1);
                last_star = Some((p, t));
            }
        }
    }
    pattern[p..].iter().all(|part| part == star)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_respect_segments() {
        for (pattern, path, expected) in [
            ("**", "", true),
            ("**", "a.b", true),
            ("", "", true),
            ("*", "", false),
            ("*", "a.b", false),
            ("a.**", "a", true),
            ("a.**", "ab", false),
            ("h.*.mlp", "h.10.mlp", true),
            ("h.*.mlp", "h.1.x.mlp", false),
            ("**.ln_*.bias", "t.h.0.ln_1.bias", true),
            ("**.b.**.d", "a.b.b.c.d", true),
        ] {
            assert_eq!(matches(pattern, path), expected, "{pattern} on {path}");
        }
    }

    #[test]
    fn no_match_offers_a_remedy() {
        let paths = ["model.layers.0.mlp.weight", "lm_head.weight"];
        let refusal = |pattern| select(pattern, "parameter", paths.into_iter()).unwrap_err();
        assert!(refusal("lm_haed.weight").message.ends_with("`lm_head.weight`"));
        assert!(refusal("mlp.weight").message.ends_with("`model.layers.0.mlp.weight`"));
        assert!(refusal("model.layers").message.ends_with("`model.layers.**`"));
        assert_eq!(refusal("x").code, 2);
    }
}
