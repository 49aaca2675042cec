//! Chats: each record is one sample, rendered by the chat template, with labels on its answers.

mod labels;
mod record;
mod store;

pub use self::labels::ChatToken;
pub use self::record::Fields;
pub use self::store::{ChatReader, ChatSizes, ChatStore};
