//! What a file's name says about it: that it is no data, or which split it belongs to.

use std::path::Path;

/// Why a file is left out of the corpus.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Reason {
    #[strum(to_string = "not the training split")]
    OtherSplit,
    #[strum(to_string = "a link that repeats or loops")]
    Link,
    #[strum(to_string = "not data")]
    NotData,
    #[strum(to_string = "a backup or a temporary file")]
    Temporary,
    #[strum(to_string = "a system file")]
    System,
    Hidden,
    Empty,
}

const COMPRESSIONS: [&str; 6] = [".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"];
const DATA_EXTENSIONS: &str = "jsonl ndjson json csv tsv parquet arrow feather bin npy";
/// Extensions of the scripts and notes that come with a data set. Such files can also be a corpus.
const ACCESSORY_EXTENSIONS: &str = "md rst py sh ipynb yaml yml toml cfg log html pdf bib pkl idx";

const SYSTEM_NAMES: [&str; 10] = [
    "desktop.ini",
    "thumbs.db",
    "ehthumbs.db",
    "$recycle.bin",
    "system volume information",
    "icon\r",
    "__macosx",
    "@eadir",
    "lost+found",
    "__pycache__",
];
const TEMPORARY_EXTENSIONS: &str = "bak orig rej swp tmp part partial crdownload incomplete lock";
const PICTURE_EXTENSIONS: &str = "png jpg jpeg gif svg webp";
const METADATA_EXTENSIONS: &str = "crc md5 sha1 sha256 sha512";
const METADATA_NAMES: &str = "_success _metadata _common_metadata _spark_metadata _temporary \
    dataset_info.json dataset_infos.json dataset_dict.json md5sums sha256sums tokenizer.json \
    tokenizer_config.json special_tokens_map.json dstop-runs train.toml";

const TRAINING_WORDS: &str = "train training";
const HELD_OUT_WORDS: &str =
    "test testing validation valid val dev eval evaluation heldout holdout";

fn listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// A file's name in lower case, without the ending of its compression.
pub struct Name {
    stem: String,
    pub extension: String,
    pub is_compressed: bool,
}

impl Name {
    pub fn of(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let inner = COMPRESSIONS.iter().find_map(|end| name.strip_suffix(end));
        let whole = inner.unwrap_or(&name);
        let (stem, extension) = whole.rsplit_once('.').unwrap_or((whole, ""));
        Self { stem: stem.into(), extension: extension.into(), is_compressed: inner.is_some() }
    }

    /// Whether the extension names a format of records or tokens.
    pub fn is_data(&self) -> bool {
        listed(DATA_EXTENSIONS, &self.extension)
    }

    pub fn is_accessory(&self) -> bool {
        listed(ACCESSORY_EXTENSIONS, &self.extension)
    }

    pub fn is_documentation(&self) -> bool {
        listed("readme license licence copying citation", &self.stem)
            && (self.extension.is_empty() || listed("md txt rst cff bib", &self.extension))
    }
}

/// The reason to skip a file or folder of this name, or `None` if it may be data.
pub fn reason_to_skip(name: &str) -> Option<Reason> {
    let name = name.to_lowercase();
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    if name.starts_with('.') {
        Some(Reason::Hidden)
    } else if SYSTEM_NAMES.contains(&&*name) || name.ends_with("zone.identifier") {
        Some(Reason::System)
    } else if name.ends_with('~')
        || (name.starts_with('#') && name.ends_with('#'))
        || name.starts_with("~$")
        || listed(TEMPORARY_EXTENSIONS, extension)
        || (extension == "arrow" && name.starts_with("cache-"))
    {
        Some(Reason::Temporary)
    } else if listed(METADATA_NAMES, &name)
        || listed(METADATA_EXTENSIONS, extension)
        || listed(PICTURE_EXTENSIONS, extension)
        || ["_committed_", "_started_"].iter().any(|start| name.starts_with(start))
    {
        Some(Reason::NotData)
    } else {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Training,
    HeldOut,
}

#[derive(Clone, Copy)]
pub struct SplitName {
    pub split: Split,
    /// False if the split's name may be there by chance, as in `the-test-of-time.txt`.
    pub is_certain: bool,
}

/// The split that a relative path names. `train/test.txt` and `test_corpus/train.txt` are training.
pub fn split(path: &Path) -> Option<SplitName> {
    let name = Name::of(path);
    let folders = path.parent().into_iter().flatten().map(|it| it.to_string_lossy().to_lowercase());
    let is_plain = name.is_data() || name.extension.is_empty() || name.extension == "txt";
    let parts = folders.map(|folder| (folder, true)).chain([(name.stem.clone(), is_plain)]);
    let mut innermost = None;
    for (part, may_be_certain) in parts {
        let words = part.split(|c: char| !c.is_alphabetic());
        // These words number shards and partitions, as in `test-00000-of-00002` and `split=test`.
        let filler = |word: &str| word.is_empty() || listed("of part shard split", word);
        let words: Vec<_> = words.filter(|word| !filler(word)).collect();
        let bare = |word: &'_ str| -> String {
            let ending =
                ["dataset", "data", "set"].into_iter().find_map(|it| word.strip_suffix(it));
            ending.unwrap_or(word).into()
        };
        let has = |list| words.iter().any(|word| listed(list, &bare(word)));
        let split = match (has(TRAINING_WORDS), has(HELD_OUT_WORDS)) {
            (true, false) => Split::Training,
            (false, true) => Split::HeldOut,
            _ => continue,
        };
        if words.len() == 1 && may_be_certain {
            return Some(SplitName { split, is_certain: true });
        }
        innermost = Some(SplitName { split, is_certain: name.is_data() });
    }
    innermost.filter(|_| !name.is_accessory())
}

/// Whether a path names a held-out split other than the test split, which is kept for the end.
pub fn is_validation(path: &Path) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    let is_test = name.split(|c: char| !c.is_alphabetic()).any(|word| word.starts_with("test"));
    split(path).is_some_and(|name| name.split == Split::HeldOut) && !is_test
}
