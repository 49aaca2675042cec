//! What sources (engine ranks, the Python agent) and the supervisor say to each other: one JSON
//! value a line. A recording stores these events, so they may gain optional fields but never
//! change the meaning of one.

mod checks;
mod command;
mod compilation;
mod event;
mod fact;
mod figures;
mod finding;
mod health;
mod kernels;
mod model;
mod phase;
mod process;
mod rank;
mod real;
mod stack;
mod step;

pub use checks::*;
pub use command::*;
pub use compilation::*;
pub use event::*;
pub use fact::*;
pub use figures::*;
pub use finding::*;
pub use health::*;
pub use kernels::*;
pub use model::*;
pub use phase::*;
pub use process::*;
pub use rank::*;
pub use real::Real;
pub use stack::*;
pub use step::*;

/// The version of these messages, which a source names in its hello.
pub const VERSION: u32 = 1;

#[cfg(test)]
mod tests {
    use schemars::Schema;
    use schemars::generate::SchemaSettings;
    use schemars::transform::RecursiveTransform;

    use super::*;

    /// The Python tests check every message of the agent against this file.
    #[test]
    fn the_schema_in_the_test_vectors_is_that_of_the_types() {
        // The supervisor ignores unknown fields, so a misspelt one would pass unseen.
        let strict = RecursiveTransform(|schema: &mut Schema| {
            schema.remove("description");
            schema.remove("default");
            if schema.get("properties").is_some() {
                schema.insert("additionalProperties".into(), false.into());
            }
        });
        let generator = SchemaSettings::default().with_transform(strict).into_generator();
        let schema = generator.into_root_schema_for::<(Event, ProcessMessage)>();
        let expected = serde_json::to_string(&schema).unwrap() + "\n";
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vectors/protocol.schema.json");
        if std::env::var("INSTA_UPDATE").is_ok_and(|update| update == "always") {
            std::fs::write(path, &expected).unwrap();
        }
        let stored = std::fs::read_to_string(path).unwrap();
        assert!(stored == expected, "run the tests with INSTA_UPDATE=always to renew {path}");
    }
}
