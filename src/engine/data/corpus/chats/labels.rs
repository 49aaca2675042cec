//! A chat's tokens, and which of them are labels: what each answer adds after its generation prompt.

use std::ops::Range;

use serde_json::{Value, json};

use super::record::Chat;
use crate::engine::data::tokenizer::{Codec, Renderer};

/// No tokenizer's tokens are this long on average, so text beyond is never within a sample.
const MOST_BYTES_OF_A_TOKEN: usize = 128;
const LABEL: u32 = 1 << 31;

/// A token's id, and in the top bit whether it is a label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ChatToken(pub(super) u32);

impl ChatToken {
    pub fn id(self) -> u32 {
        self.0 & !LABEL
    }

    pub fn is_label(self) -> bool {
        self.0 & LABEL != 0
    }
}

pub struct Labeller {
    pub renderer: Renderer,
    pub codec: Codec,
    pub most_tokens: usize,
}

impl Labeller {
    /// The tokens up to the last label, since no loss depends on later ones, and whether the chat
    /// had to be cut.
    pub fn tokens(&self, chat: &Chat) -> Result<(Vec<ChatToken>, bool), String> {
        let whole = self.renderer.render(&chat.messages, &chat.variables, false)?;
        let limit = whole.floor_char_boundary(self.most_tokens * MOST_BYTES_OF_A_TOKEN + 4096);
        let encode =
            |end: usize| self.codec.tokens(&whole[..end.min(limit)]).map_err(|it| it.message);
        let mut ids = encode(limit)?;
        let is_cut = ids.len() > self.most_tokens;
        ids.truncate(self.most_tokens);
        let mut tokens: Vec<_> = ids.iter().copied().map(ChatToken).collect();
        let (mut searched, mut last_label) = (0, 0);
        let turns = chat.messages.iter().enumerate().skip(1);
        for (turn, message) in turns.filter(|it| it.1["role"] == "assistant") {
            let answer = self.answer(chat, turn, &whole).and_then(|(so_far, start)| {
                let hidden = || {
                    format!("the chat template hides or alters answer {turn} once others follow it")
                };
                Ok((locate(&whole, &so_far, start, searched).ok_or_else(hidden)?, so_far))
            });
            searched = answer.as_ref().map_or(searched, |(span, _)| span.end);
            // A weight of 0 is OpenAI's mark for an answer that is not to be learnt.
            if turn < chat.first_answer || message["weight"].as_f64() == Some(0.0) {
                continue;
            }
            let (span, so_far) = answer?;
            let start = self.first_token_after(&encode(span.start)?, &ids).max(1);
            if start >= ids.len() {
                break;
            }
            let end = match span.end {
                end if end >= limit => ids.len(),
                end if whole.starts_with(&so_far) => encode(end)?.len().min(ids.len()),
                // Such a span may end within a special token.
                end => shared_length(&encode(end)?, &ids),
            };
            for token in tokens.iter_mut().take(end).skip(start) {
                (token.0, last_label) = (token.0 | LABEL, end);
            }
        }
        ids.truncate(last_label);
        self.codec.checked(ids).map_err(|it| it.message)?;
        tokens.truncate(last_label);
        Ok((tokens, is_cut))
    }

    /// Renders the chat up to the end of an answer, and finds where in that the answer begins.
    fn answer(&self, chat: &Chat, turn: usize, whole: &str) -> Result<(String, usize), String> {
        let render = |messages: &[Value], with_prompt| {
            self.renderer.render(messages, &chat.variables, with_prompt)
        };
        let (before, is_last) = (&chat.messages[..turn], turn + 1 == chat.messages.len());
        let so_far = if is_last { whole.into() } else { render(&chat.messages[..=turn], false)? };
        let mut prompt = render(before, true)?;
        if !so_far.starts_with(&prompt) {
            // A question may look different once it is answered. Another answer shows how.
            let other = json!({"role": "assistant", "content": "\u{e000}"});
            prompt = render(&[before, &[other]].concat(), false)?;
        }
        let start = common_prefix(&prompt, &so_far);
        Ok((so_far, start))
    }

    /// The first of `ids` with text beyond the prompt's. A prompt's last space may join that token.
    fn first_token_after(&self, prompt: &[u32], ids: &[u32]) -> usize {
        let shared = shared_length(prompt, ids);
        let bytes =
            |ids: &[u32]| self.codec.decode(&Vec::from_iter(ids.iter().map(|&id| id.into()))).len();
        let is_beyond = |&index: &usize| bytes(&ids[..=index]) > bytes(prompt);
        (shared..prompt.len().min(ids.len())).find(is_beyond).unwrap_or(prompt.len())
    }
}

/// Where the answer that ends `so_far`, from `start` on, lies in the whole chat after `searched`.
///
/// `so_far` is not always a beginning of the whole. A template may give only the last answer its
/// reasoning or an end token, or move the system message to the last question.
fn locate(whole: &str, so_far: &str, start: usize, searched: usize) -> Option<Range<usize>> {
    let answer = &so_far[start..];
    let Some(rest) = whole.strip_prefix(&so_far[..start]) else {
        let start = searched + whole[searched..].find(answer)?;
        return Some(start..start + answer.len());
    };
    let mut endings = answer.char_indices().map(|(at, _)| &answer[at..]);
    let ending = endings.find(|ending| rest.starts_with(ending)).map_or(0, str::len);
    Some(start..start + ending.max(common_prefix(answer, rest)))
}

fn common_prefix(one: &str, other: &str) -> usize {
    one.floor_char_boundary(shared_length(one.as_bytes(), other.as_bytes()))
}

/// How many items two slices have in common at their start.
fn shared_length<T: PartialEq>(one: &[T], other: &[T]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::locate;

    #[test]
    fn an_answer_is_found_where_the_template_treats_the_last_one_differently() {
        for (whole, so_far, start) in [
            ("Q:a A:b. Q:c A:d. ", "Q:a A:b. ", 6),
            ("Q:a A:b. Q:c A:(think)d. ", "Q:a A:(think)b. ", 6),
            ("Q:a A:b. Q:c A:d. END", "Q:a A:b. END", 6),
            ("Q:a A:b. Q:system c A:d. ", "Q:system a A:b. ", 13),
        ] {
            assert_eq!(locate(whole, so_far, start, 0), Some(6..9), "{whole}");
        }
        assert_eq!(locate("Q:c A:d. ", "Q:a A:b. ", 6, 0), None);
    }
}
