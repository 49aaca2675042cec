//! Snapshot files.

use std::path::Path;

use serde::Deserialize;

use crate::error::Failure;
use crate::fs::write_atomically;
use crate::profile::{SCHEMA, Snapshot};

pub fn write_snapshot(path: &Path, snapshot: &Snapshot) -> Result<(), Failure> {
    write_atomically(path, |file| {
        serde_json::to_writer(&mut *file, snapshot)?;
        writeln!(file)
    })
}

/// Parses a snapshot. An error's text is meant to follow the file's name.
pub fn parse_snapshot(bytes: &[u8]) -> Result<Snapshot, String> {
    let damage = match serde_json::from_slice::<Snapshot>(bytes) {
        Ok(mut snapshot) if snapshot.schema == SCHEMA => {
            snapshot.mark_lower_bounds();
            return Ok(snapshot);
        }
        Ok(_) => None,
        Err(error) => Some(error),
    };
    check_schema(bytes, SCHEMA)?;
    Err(match damage {
        Some(error) if !error.is_eof() => format!("is damaged: {error}; take the snapshot again"),
        _ => "is cut off; copy it or take the snapshot again".into(),
    })
}

/// Refuses a file of another kind or format, even if the rest of it cannot be read.
pub fn check_schema(bytes: &[u8], expected: &str) -> Result<(), String> {
    let found = schema_of(bytes).unwrap_or_default();
    let split = |schema: &str| {
        let (kind, version) = schema.split_once('/')?;
        Some((kind.to_owned(), version.parse::<u64>().ok()?))
    };
    match split(&found).zip(split(expected)) {
        Some((found, expected)) if found == expected => Ok(()),
        Some(((kind, version), (own_kind, own))) if kind == own_kind && version > own => Err(
            format!("is in a newer format, {found}; this dstop reads {expected}, so upgrade it"),
        ),
        _ if bytes.trim_ascii().is_empty() => Err("is empty".into()),
        _ => Err("is neither a snapshot nor a recording; `w` on the screen and `--snapshot FILE` \
                  write a snapshot, and each run's folder holds its recording.jsonl"
            .into()),
    }
}

/// The `schema` of the file's first JSON object. dstop writes it first, which is all that a
/// damaged file has to go by; other tools may have sorted the keys.
pub fn schema_of(bytes: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Head {
        schema: String,
    }
    fn first<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Option<T> {
        serde_json::Deserializer::from_slice(bytes).into_iter().next()?.ok()
    }
    let tokens: [&[u8]; 3] = [b"{", b"\"schema\"", b":"];
    let value = tokens.iter().try_fold(bytes, |rest, token| rest.trim_ascii().strip_prefix(*token));
    value.and_then(first).or_else(|| first(bytes).map(|head: Head| head.schema))
}

#[cfg(test)]
mod tests {
    use schemars::Schema;
    use schemars::generate::SchemaSettings;
    use schemars::transform::RecursiveTransform;

    use super::*;

    #[test]
    fn the_published_schema_is_that_of_the_type() {
        // An absent field is unknown to a reader, whatever it is loaded as here.
        let no_defaults = RecursiveTransform(|schema: &mut Schema| _ = schema.remove("default"));
        let generator = SchemaSettings::default().with_transform(no_defaults).into_generator();
        let mut schema = generator.into_root_schema_for::<Snapshot>();
        schema.insert("required".into(), ["schema"].into());
        let expected = serde_json::to_string_pretty(&schema).unwrap() + "\n";
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/assets/snapshot.schema.json");
        if std::env::var("INSTA_UPDATE").is_ok_and(|update| update == "always") {
            std::fs::write(path, &expected).unwrap();
        }
        let published = std::fs::read_to_string(path).unwrap();
        assert!(published == expected, "run the tests with INSTA_UPDATE=always to renew {path}");
    }
}
