// SPDX-License-Identifier: GPL-2.0

//! Files of cluster keys. No error quotes a line of a file, since any line may hold a key.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{anyhow, bail, ensure, Context};
use ferry_netlink::Key;

const KEYS_MAX: usize = 2;
const DIGITS: usize = 2 * size_of::<Key>();
const FILE_BYTES_MAX: usize = 64 << 10;
const OPEN_TO_OTHERS: u32 = 0o066;

/// Makes a file that holds a new key, and that only its owner can read.
pub fn generate(path: &Path) -> anyhow::Result<()> {
    let mut key = Key::default();
    // Unlike urandom, this waits until the kernel's generator is seeded.
    File::open("/dev/random")
        .and_then(|mut random| random.read_exact(&mut key))
        .context("cannot read /dev/random")?;
    let line = key.map(|byte| format!("{byte:02x}")).concat() + "\n";

    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    file.write_all(line.as_bytes())
        .and_then(|()| file.sync_all())
        .or_else(|error| fs::remove_file(path).and(Err(error)))?;
    Ok(())
}

/// Reads the keys from a file, which only root may own, read or write.
pub fn read(path: &Path) -> anyhow::Result<Vec<Key>> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a directory");
    let (uid, mode) = (metadata.uid(), metadata.mode() & 0o777);
    ensure!(
        uid == 0,
        "it belongs to user {uid}, and not to root (chown root)"
    );
    if mode & OPEN_TO_OTHERS != 0 {
        bail!("its mode is {mode:o}, so others than root can read or write it (chmod 600)");
    }

    let mut bytes = Vec::new();
    file.take(FILE_BYTES_MAX as u64 + 1)
        .read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= FILE_BYTES_MAX, "it is too long for keys");
    parse(&String::from_utf8_lossy(&bytes))
}

pub fn is_key(text: &str) -> bool {
    parse_key(text).is_ok()
}

fn parse(text: &str) -> anyhow::Result<Vec<Key>> {
    ensure!(!text.contains('\0'), "it is not text in UTF-8");
    let mut keys = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        // Carriage returns alone also end lines, or a comment could swallow a key.
        for part in line.split('\r') {
            let key = part.split('#').next().unwrap_or_default().trim();
            if !key.is_empty() {
                keys.push(parse_key(key).with_context(|| format!("line {number}"))?);
            }
        }
    }
    match keys.len() {
        0 => bail!("it holds no key; to have none, run 'ferry key clear'"),
        1..=KEYS_MAX => Ok(keys),
        count => bail!("it holds {count} keys, and the most is {KEYS_MAX}"),
    }
}

fn parse_key(text: &str) -> anyhow::Result<Key> {
    let wrong = |found| anyhow!("a key is {DIGITS} hexadecimal digits, but this has {found}");
    let text = text.strip_prefix("0x").unwrap_or(text);
    let digits: Option<Vec<_>> = text.chars().map(|digit| digit.to_digit(16)).collect();
    let digits = digits.ok_or_else(|| wrong("other characters".into()))?;
    ensure!(digits.len() == DIGITS, wrong(digits.len().to_string()));
    Ok(std::array::from_fn(|index| {
        (digits[2 * index] * 16 + digits[2 * index + 1]) as u8
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

    #[test]
    fn keys_are_read_however_the_file_was_saved() {
        let key: Key = std::array::from_fn(|index| index as u8);
        let other = "Fe".repeat(32);
        for text in [
            format!("{KEY}\n{other}"),
            format!("\u{feff}{KEY}\r\n{other}\r\n\r\n"),
            format!("# old\r{KEY}\r# new\r{other}\r"),
            format!("# keys\n\n  0x{KEY}\t# old\n{other}\u{a0}\n"),
        ] {
            assert_eq!(parse(&text).unwrap(), [key, [0xfe; 32]], "{text:?}");
        }
    }

    #[test]
    fn errors_name_the_cause_and_quote_nothing() {
        for (text, cause) in [
            (format!("#\n{}", &KEY[1..]), "line 2: a key is 64"),
            (format!("{KEY}0"), "this has 65"),
            (format!("key = {KEY}"), "other characters"),
            (format!("{KEY} {KEY}"), "other characters"),
            (format!("{KEY}\n").repeat(3), "3 keys"),
            (format!("# {KEY}"), "no key"),
            (KEY.replace('0', "0\0"), "UTF-8"),
        ] {
            let error = format!("{:#}", parse(&text).unwrap_err());
            assert!(error.contains(cause), "{error}");
            assert!(!error.contains(&KEY[8..16]), "{error}");
        }
    }
}
