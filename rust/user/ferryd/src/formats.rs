// SPDX-License-Identifier: GPL-2.0

//! The parsers of the text files that `ferryd` reads, and [`Input`], the line reader that they
//! share.
//!
//! The reader hides how a file was saved: UTF-8 or UTF-16, a byte order mark, any line ending or
//! none, comments, blank lines and any kind of space.

pub mod hosts;
pub mod ibacm;
pub mod node_records;
pub mod routes;
pub mod subuid;

use std::{
    fmt,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use encoding_rs_io::DecodeReaderBytes;
use ferry_netlink::{partition, text::printable, Error};

pub const LINE_BYTES_MAX: usize = 4096;
/// The size limit of the files that hold settings rather than data.
pub const SETTINGS_BYTES_MAX: u64 = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;
/// The reader gives up on a file after this many wrong lines.
const PROBLEMS_MAX: usize = 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// A file and, if known, a line in it. It prints as `file:line`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FilePosition {
    pub file: PathBuf,
    pub line: Option<u64>,
}

impl FilePosition {
    pub fn file(file: &Path) -> Self {
        Self {
            file: file.into(),
            line: None,
        }
    }

    pub fn line(file: &Path, line: u64) -> Self {
        Self {
            file: file.into(),
            line: Some(line),
        }
    }

    /// An error at this position.
    pub fn problem(&self, cause: impl fmt::Display) -> Problems {
        Problems(vec![printable(&format!("{self}: {cause}"))])
    }
}

impl fmt::Display for FilePosition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.file.display())?;
        self.line.map_or(Ok(()), |line| write!(out, ":{line}"))
    }
}

/// A list of errors in files, each as a printable `file:line: cause`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Problems(pub Vec<String>);

impl Problems {
    /// Adds the problems of `result` to the list, so that one run can report them all. Returns the
    /// value if `result` has one.
    pub fn record<T>(&mut self, result: Result<T, Self>) -> Option<T> {
        result.map_err(|problems| self.0.extend(problems.0)).ok()
    }

    pub fn into_result(self) -> Result<(), Self> {
        if self.0.is_empty() {
            Ok(())
        } else {
            Err(self)
        }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.join("\n"))
    }
}

impl std::error::Error for Problems {}

/// Quotes a word of the input for a message, cut to a length that can be read.
fn quoted(word: &str) -> String {
    match word.char_indices().nth(64) {
        Some((end, _)) => format!("'{}...'", &word[..end]),
        None => format!("'{word}'"),
    }
}

/// ibacm's and ibssa's files have P_Keys in hexadecimal, with or without `0x`.
fn parse_pkey(word: &str) -> Result<u16, String> {
    let hex = word.to_ascii_lowercase();
    u16::from_str_radix(hex.strip_prefix("0x").unwrap_or(&hex), 16)
        .ok()
        .filter(|&pkey| partition(pkey) != 0)
        .ok_or_else(|| format!("{} is not a P_Key in hexadecimal", quoted(word)))
}

/// Text to be parsed, and the name under which its problems are reported.
pub struct Input<'a> {
    name: PathBuf,
    reader: Box<dyn Read + 'a>,
    /// The size in bytes; 0 for a pipe.
    length: u64,
}

impl<'a> Input<'a> {
    pub fn open(path: &Path) -> Result<Self, Problems> {
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (length, file) =
            opened.map_err(|error| FilePosition::file(path).problem(Error::from(error)))?;
        Ok(Self {
            name: path.into(),
            reader: Box::new(file),
            length,
        })
    }

    pub fn from_bytes(name: &str, bytes: &'a [u8]) -> Self {
        Self {
            name: name.into(),
            reader: Box::new(bytes),
            length: bytes.len() as u64,
        }
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    /// The whole text, with `\n` for every line ending.
    pub fn text(self, bytes_max: u64) -> Result<String, Problems> {
        let mut text = String::new();
        self.raw_lines(bytes_max, |_, line| {
            text.extend([line, "\n"]);
            Ok(())
        })?;
        Ok(text)
    }

    /// The text of keys or certificates, without the indentation that pasting may have added.
    pub fn pem(self, bytes_max: u64) -> Result<String, Problems> {
        let text = self.text(bytes_max)?;
        Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
    }

    /// Calls `parse` with the number and the trimmed text of each line that holds more than a
    /// comment. If the line is wrong, `parse` returns the cause.
    pub fn lines(
        self,
        bytes_max: u64,
        mut parse: impl FnMut(u64, &str) -> Result<(), String>,
    ) -> Result<(), Problems> {
        self.raw_lines(bytes_max, |number, line| {
            let content = line.split_once('#').map_or(line, |(content, _)| content);
            match content.trim() {
                "" => Ok(()),
                content => parse(number, content),
            }
        })
    }

    fn raw_lines(
        self,
        bytes_max: u64,
        mut parse: impl FnMut(u64, &str) -> Result<(), String>,
    ) -> Result<(), Problems> {
        let name = self.name;
        let unreadable = |error| FilePosition::file(&name).problem(Error::from(error));
        if self.length > bytes_max {
            return Err(unreadable(too_large(bytes_max)));
        }
        // A pipe shows its length only as it is read.
        let mut bytes = self.reader.take(bytes_max.saturating_add(1));
        let mut text = BufReader::with_capacity(BUFFER_BYTES, DecodeReaderBytes::new(&mut bytes));

        let mut problems = Problems::default();
        let mut line = Vec::new();
        for number in 1.. {
            if !next_line(&mut text, &mut line).map_err(unreadable)? {
                break;
            }
            let too_long = line.len() > LINE_BYTES_MAX;
            let outcome = if too_long {
                Err(format!("the line is longer than {LINE_BYTES_MAX} bytes"))
            } else {
                // Files that were concatenated have byte order marks at the start of lines.
                let line = String::from_utf8_lossy(&line);
                parse(number, line.trim_start_matches(BYTE_ORDER_MARK))
            };
            problems
                .record(outcome.map_err(|cause| FilePosition::line(&name, number).problem(cause)));
            if problems.0.len() == PROBLEMS_MAX {
                let last = FilePosition::file(&name).problem("too many errors to go on");
                problems.0.extend(last.0);
                break;
            } else if too_long {
                break;
            }
        }
        if bytes.limit() == 0 {
            return Err(unreadable(too_large(bytes_max)));
        }
        problems.into_result()
    }
}

/// Reads up to LF, CRLF or CR, or until the line is too long. Returns false at the end.
fn next_line(text: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    while line.len() <= LINE_BYTES_MAX {
        let buffer = text.fill_buf()?;
        let is_ending = |&byte: &u8| byte == b'\n' || byte == b'\r';
        let Some(end) = buffer.iter().position(is_ending) else {
            if buffer.is_empty() {
                break;
            }
            line.extend_from_slice(buffer);
            let length = buffer.len();
            text.consume(length);
            continue;
        };
        line.extend_from_slice(&buffer[..end]);
        let is_return = buffer[end] == b'\r';
        text.consume(end + 1);
        let is_pair = is_return && text.fill_buf()?.starts_with(b"\n");
        text.consume(is_pair.into());
        return Ok(true);
    }
    Ok(!line.is_empty())
}

fn too_large(bytes_max: u64) -> io::Error {
    io::Error::other(format!("the file is larger than {} MiB", bytes_max >> 20))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_pipe_is_refused_at_the_limit() {
        let pipe = Input {
            name: "pipe".into(),
            reader: Box::new(io::repeat(b'\n')),
            length: 0,
        };
        let refusal = pipe.text(1 << 20).unwrap_err().to_string();
        assert_eq!(refusal, "pipe: the file is larger than 1 MiB");
    }
}
