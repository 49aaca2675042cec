//! Finds secrets in text by their own form, or by what stands before them.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::names::{self, Secrecy};

/// Where an alternative has a group, only the group is secret. A URL's password may hold `/`, `?`
/// or `#` unescaped, unless it could be a port.
const FORMS: &str = r#"(?x-u)
      (?:hf_|api_org_|gh[oprsu]_|npm_)[A-Za-z0-9]{30,}
    | (?:github_pat_|glpat-|wandb_v1_|xox[abeprs]-|pypi-AgE|ya29\.|AIza)[\w-]{20,}
    | \b(?:AKIA|ASIA)[A-Z0-9]{16}\b
    | \bsk-(?:proj-|ant-|svcacct-|[A-Za-z0-9]{20})[\w-]*
    | \bdapi[0-9a-f]{32}
    | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*
    | -----BEGIN[A-Z\x20]*PRIVATE\x20KEY-----([\w\s+/=\\]{32,})
    | \bBearer\x20([\w.~+/=-]{16,})
    | (?i:authorization)['"]?[:=]\x20?['"]?(?i:basic|bearer|token)\x20([\w.~+/=-]{8,})
    | ://[\w.%+~-]*:((?u:[^\s/@"']+@[^\s@"']+))@[\w\[]
    | ://[\w.%+~@-]*:([!$-.0-9:;=@-Z^_a-z~]+)@
    | ://[\w.%+~@-]*:((?u:[0-9]*[^0-9\s/?\#@"'\[][^\s@"']*))@
    | ://([\w-]{20,})@
    | ://(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{16,})
    | [?&]key=([\w-]{16,})
    | wandb\x20login\x20(?:--\w+\x20)*([\w-]{32,})
"#;

/// The end of a name that may be a secret's, and what parts it from a value: `=`, `: `, a space,
/// the quotes and the comma of a printed list of arguments, or the dots of Megatron's table.
const NAME_END: &str = r#"(?xi-u)
    (?:token|key|secret|pass(?:word|wd|phrase)?|pwd|sig(?:nature)?|credentials?)
    (\\?['"]?(?:\x20*[=:]\x20*|,\x20?|\x20+\.{3,}\x20+|\x20+))
"#;

/// What follows an unquoted value with no space between: the next field, or closing punctuation.
const AFTER_VALUE: &str = r"(?-u)[,;&]\w+=|[,;&)}:]+$";

static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    [FORMS, NAME_END, AFTER_VALUE].map(|source| Regex::new(source).expect("it is valid"))
});

/// The byte ranges of the secrets in the text, which may overlap.
pub fn secrets(text: &str) -> Vec<Range<usize>> {
    let [forms, name_end, _] = &*PATTERNS;
    let mut found = Vec::new();
    if forms.is_match(text) {
        let secret = |groups: regex::Captures| Some(groups.iter().flatten().last()?.range());
        found.extend(forms.captures_iter(text).filter_map(secret));
    }
    if name_end.is_match(text) {
        let separators = name_end.captures_iter(text).filter_map(|groups| groups.get(1));
        found.extend(separators.filter_map(|separator| named_value(text, separator.range())));
    }
    found
}

/// Bounds the work on a line that repeats a name without end.
const LONGEST_NAME: usize = 128;
const LONGEST_VALUE: usize = 4096;

fn named_value(text: &str, separator: Range<usize>) -> Option<Range<usize>> {
    let before = &text
        [text.ceil_char_boundary(separator.start.saturating_sub(LONGEST_NAME))..separator.start];
    let name = &before[before.trim_end_matches(is_in_name).len()..];
    let secrecy = names::secrecy(name)?;
    let assigned = text[separator.clone()].contains('=');
    let labelled = text[separator.clone()].contains([':', '.']);
    if !(assigned || labelled || name.starts_with("--")) {
        return None;
    }

    let rest = &text[separator.end..text.floor_char_boundary(separator.end + LONGEST_VALUE)];
    let quote =
        ["\"", "'", "\\\"", "\\'", "b\"", "b'"].into_iter().find(|quote| rest.starts_with(quote));
    let start = quote.map_or(0, str::len);
    // A password may hold any punctuation, so only a space or the next `name=` ends it.
    let ends = if secrecy == Secrecy::Password { "\"'`" } else { "\"'`,;&)}" };
    let length = match quote.map(|quote| quote.trim_start_matches('b')) {
        Some(quote) => {
            let mut found = rest[start..].match_indices(quote).map(|(at, _)| at);
            found.find(|&at| quote.len() > 1 || !rest[..start + at].ends_with('\\'))
        }
        None => {
            let end = rest.find(|c: char| c.is_whitespace() || c.is_control() || ends.contains(c));
            let word = &rest[..end.unwrap_or(rest.len())];
            Some(PATTERNS[2].find(word).map_or(word.len(), |after| after.start()))
        }
    };
    let value = &rest[start..length.map_or(rest.len(), |length| start + length)];
    let is_ordinary = value.starts_with("--")
        || (quote.is_none() && (is_code(name, value) || (!assigned && is_prose(value))));
    let start = separator.end + start;
    (!is_ordinary && secrecy.covers(value)).then(|| start..start + value.len())
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(character)
}

/// Whether the value is source code, as in `token=args.hub_token` or `password = getpass()`.
fn is_code(name: &str, value: &str) -> bool {
    let head = value.split(['(', '[']).next().unwrap_or_default();
    let is_identifier = head.chars().all(|c| c.is_ascii_alphabetic() || "_.".contains(c));
    let is_call = head.len() < value.len();
    let is_variable = !name.starts_with("--")
        && name.contains(char::is_lowercase)
        && (head.contains('.') || head == "key" || names::secrecy(head).is_some());
    (is_identifier && (is_call || is_variable) && !names::looks_random(head))
        || value.starts_with('=')
}

/// Whether the value is prose, as in `pass --token to log in` or `password: required`.
fn is_prose(value: &str) -> bool {
    let word = value.trim_matches(|character: char| ".:!?([]".contains(character));
    word.len() < 16
        && word.chars().all(|character| character.is_alphabetic() || "_-".contains(character))
        && !names::looks_random(word)
}
