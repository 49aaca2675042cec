//! Tells from a name and its value whether the value is a secret. In model training most things
//! called a token or a key are not.

use std::path::Path;

/// What takes the place of a secret.
pub const MARK: &str = "[redacted]";

/// A token or a key of one of these kinds is a credential.
const CREDENTIAL_KINDS: [&str; 22] = [
    "access",
    "account",
    "api",
    "app",
    "auth",
    "aws",
    "bearer",
    "bot",
    "client",
    "gh",
    "github",
    "gitlab",
    "hf",
    "hub",
    "huggingface",
    "license",
    "oauth",
    "private",
    "refresh",
    "secret",
    "session",
    "wandb",
];
const PASSWORDS: [&str; 6] = ["password", "passwd", "passphrase", "secret", "apikey", "apitoken"];
/// A variable that ends in one of these says where a secret is, or what it is called.
const REFERENCES: [&str; 8] = ["dir", "file", "id", "name", "path", "sock", "url", "user"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrecy {
    /// Even a number is a secret.
    Password,
    Credential,
    /// Only a value that looks random is a secret.
    Possible,
}

/// How secret the value of a name in text is, judged by the name's last word.
pub fn secrecy(name: &str) -> Option<Secrecy> {
    let words = words(name);
    let (last, before) = words.split_last()?;
    let kind = before.last().map(String::as_str);
    let of_credential = kind.is_some_and(|kind| CREDENTIAL_KINDS.contains(&kind));
    let is_flag_or_variable = name.starts_with("--") || !name.contains(char::is_lowercase);
    match last.as_str() {
        last if PASSWORDS.iter().any(|word| last.ends_with(word)) => Some(Secrecy::Password),
        "pwd" | "pass" if kind.is_some() && is_flag_or_variable => Some(Secrecy::Possible),
        "token" | "key" if of_credential => Some(Secrecy::Credential),
        "token" if kind.is_none() && is_flag_or_variable => Some(Secrecy::Credential),
        "key" if is_flag_or_variable => Some(Secrecy::Possible),
        "token" | "sig" | "signature" | "credential" | "credentials" => Some(Secrecy::Possible),
        _ => None,
    }
}

/// Like `secrecy`, for a variable whose telling word need not be last, as in `HF_TOKEN_WRITE`.
pub fn secrecy_of_variable(name: &str) -> Option<Secrecy> {
    let words = words(name);
    match words.last()?.as_str() {
        last if REFERENCES.contains(&last) => None,
        // An exported value is a secret whatever it looks like, unless it is a vocabulary's token.
        "pwd" | "pass" if words.len() > 1 => Some(Secrecy::Credential),
        "token" if !words.iter().any(|word| is_special_token(word)) => Some(Secrecy::Credential),
        _ => secrecy(name).or_else(|| {
            let telling = |word: &String| word == "auth" || secrecy(&word.to_uppercase()).is_some();
            words.iter().any(telling).then_some(Secrecy::Possible)
        }),
    }
}

fn is_special_token(word: &str) -> bool {
    ["bos", "cls", "end", "eos", "eot", "mask", "pad", "sep", "start", "stop", "unk"]
        .contains(&word)
}

impl Secrecy {
    pub fn covers(self, value: &str) -> bool {
        let is_placeholder = value.is_empty()
            || value.starts_with(['<', '{'])
            || value.strip_prefix('$').is_some_and(|rest| !rest.contains(char::is_lowercase))
            || value.chars().all(|character| character == '*')
            || ["none", "null", "true", "false", MARK].contains(&&*value.to_lowercase());
        let is_file = value.contains('/') && Path::new(value).exists();
        !is_placeholder
            && !is_file
            && match self {
                Self::Password => true,
                Self::Credential => value.len() >= 16 || value.parse::<f64>().is_err(),
                Self::Possible => {
                    looks_random(value) && !(value.contains('.') && value.parse::<f64>().is_ok())
                }
            }
    }
}

/// Whether the value has a long run that mixes letters with digits, or often changes case.
pub fn looks_random(value: &str) -> bool {
    let runs = value.split(|character: char| !character.is_ascii_alphanumeric());
    runs.filter(|run| run.len() >= 12).any(|run| {
        let count = |test: fn(&u8) -> bool| run.bytes().filter(test).count();
        let (digits, capitals) = (count(u8::is_ascii_digit), count(u8::is_ascii_uppercase));
        (1..run.len()).contains(&digits) || (run.len() / 4..run.len()).contains(&capitals)
    })
}

/// A name's words in lower case: `--hubToken` and `HUB_TOKEN` both give `hub` and `token`.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut after_lower_case = false;
    for character in name.chars() {
        if after_lower_case && character.is_uppercase() {
            spaced.push(' ');
        }
        after_lower_case = character.is_lowercase();
        spaced.push(character.to_ascii_lowercase());
    }
    spaced.split([' ', '_', '-', '.']).filter(|word| !word.is_empty()).map(Into::into).collect()
}
