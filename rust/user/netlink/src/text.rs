// SPDX-License-Identifier: GPL-2.0

//! Numbers as admins type them, and text that is safe to print.

use crate::settings;
pub use crate::settings::switch;

/// Reads a decimal number, or a hexadecimal one after `0x`.
pub fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let value = settings::number(text).ok_or("not a number (decimal, or hexadecimal after 0x)")?;
    T::try_from(value).map_err(|_| format!("more than {} bits", size_of::<T>() * 8))
}

/// Whether the text is only digits and dots, and so is meant as an IPv4 address and not a name.
pub fn is_dotted_number(text: &str) -> bool {
    let is_allowed = |byte: u8| byte == b'.' || byte.is_ascii_digit();
    text.contains('.') && text.bytes().all(is_allowed)
}

/// The text between the brackets, if `text` has the form `[...]`.
pub fn in_brackets(text: &str) -> Option<&str> {
    text.strip_prefix('[')?.strip_suffix(']')
}

/// Escapes whatever a terminal would act on or hide. Any node can choose its
/// own description, so text from outside passes through here.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\\' | '"' | '\'' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}
