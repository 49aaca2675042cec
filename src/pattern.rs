//! Patterns over dotted paths: `*` stays within a segment, `**` spans any number of them.

use regex::Regex;

use crate::error::Failure;

/// A compiled pattern. It holds `None`, and matches nothing, if the pattern is too long to compile.
pub struct Pattern(Option<Regex>);

impl Pattern {
    pub fn new(pattern: &str) -> Self {
        // With a dot before every segment, the root's empty path is no special case.
        let segment = |part: &str| match part {
            "**" => r"(\.[^.]*)*".into(),
            _ => format!(r"\.{}", regex::escape(part).replace(r"\*", "[^.]*")),
        };
        let segments: String = dotted(pattern).split('.').skip(1).map(segment).collect();
        Self(Regex::new(&format!("^{segments}$")).ok())
    }

    pub fn matches(&self, path: &str) -> bool {
        self.0.as_ref().is_some_and(|regex| regex.is_match(&dotted(path)))
    }
}

fn dotted(path: &str) -> String {
    if path.is_empty() { String::new() } else { format!(".{path}") }
}

/// The indices of the paths that match. No match is an error that offers the nearest path.
pub fn select<'a>(
    pattern: &str,
    noun: &str,
    paths: impl Iterator<Item = &'a str> + Clone,
) -> Result<Vec<usize>, Failure> {
    let compiled = Pattern::new(pattern);
    let matching = paths.clone().enumerate().filter(|(_, path)| compiled.matches(path));
    let found: Vec<_> = matching.map(|(index, _)| index).collect();
    if !found.is_empty() {
        return Ok(found);
    }
    let inside = format!("{pattern}.**");
    let below = Pattern::new(&inside);
    let remedy = if paths.clone().any(|path| below.matches(path)) {
        format!("for everything below it, write `{inside}`")
    } else {
        // A path that ends in the pattern is the likeliest, since people leave the prefix out.
        let start: String = pattern.chars().take(200).collect();
        let suffix = Pattern::new(&format!("**.{start}"));
        let distance =
            |path: &&str| (!suffix.matches(path)).then(|| strsim::levenshtein(&start, path));
        let nearest = paths.filter(|path| !path.is_empty()).min_by_key(distance);
        nearest.map_or("there is none yet".into(), |path| format!("the nearest is `{path}`"))
    };
    Err(Failure::usage(format!("`{pattern}` matches no {noun}; {remedy}")))
}

/// The pattern for a module and everything below it.
pub fn subtree(path: &str) -> String {
    if path.is_empty() { "**".into() } else { format!("{path}.**") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_respect_segments() {
        // The Python agent passes the same cases.
        let cases = include_str!("../tests/vectors/patterns.json");
        for (pattern, path, expected) in
            serde_json::from_str::<Vec<(&str, &str, bool)>>(cases).unwrap()
        {
            assert_eq!(Pattern::new(pattern).matches(path), expected, "{pattern} on {path}");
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
