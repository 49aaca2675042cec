//! Files that other tools and later runs read.

mod csv;
pub mod diff;
mod file;
mod grid;
mod snapshot;
mod stream;
mod table;
pub mod tensorboard;
mod trace;

pub use self::csv::module_csv;
pub use file::{bad_file, read_within_limit, write_atomically};
pub use grid::grid;
pub use snapshot::{check_schema, parse_snapshot, schema_of, write_snapshot};
pub use stream::{is_stderr, is_stdout, is_stream};
pub use table::module_table;
pub use trace::write_trace;
