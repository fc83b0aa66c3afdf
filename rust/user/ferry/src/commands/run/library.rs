// SPDX-License-Identifier: GPL-2.0

//! Finding libferry-preload.so, and naming it to the dynamic linker.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{ensure, Context};

const LIBRARY: &str = "libferry-preload.so";

/// Adds the library to the environment of this process, which has only one thread.
pub fn preload() -> anyhow::Result<()> {
    let directory = find_directory()?;
    for (variable, entry) in entries(&directory)? {
        let list = env::var_os(variable).unwrap_or_default();
        env::set_var(variable, appended(list, entry.as_os_str()));
    }
    Ok(())
}

/// The library lies beside ferry in a build tree, and in PREFIX/lib/ferry once it is installed.
fn find_directory() -> anyhow::Result<PathBuf> {
    let ferry = env::current_exe().context("cannot find ferry's own file; mount /proc")?;
    let beside = ferry.parent().unwrap_or(&ferry);
    let installed = beside.parent().unwrap_or(beside).join("lib/ferry");
    let found = [beside, &installed]
        .into_iter()
        .find(|directory| directory.join(LIBRARY).is_file());
    found.map(Into::into).with_context(|| {
        let installed = installed.display();
        format!("{LIBRARY} is not in {installed}; install Ferry's packages, or run `make install`")
    })
}

/// What to add to which of ld.so's variables.
///
/// ld.so has no quoting. It splits LD_PRELOAD at spaces and colons, and LD_LIBRARY_PATH at
/// semicolons and colons, and expands words such as `$LIB` in both.
fn entries(directory: &Path) -> anyhow::Result<Vec<(&'static str, PathBuf)>> {
    let bytes = directory.as_os_str().as_bytes();
    let lacks = |special: &[u8]| !bytes.iter().any(|byte| special.contains(byte));
    if lacks(b" :$") {
        return Ok(vec![("LD_PRELOAD", directory.join(LIBRARY))]);
    }
    ensure!(
        lacks(b";:$"),
        "ld.so cannot load from {}; move Ferry to a path without ':', ';' or '$'",
        directory.display()
    );
    Ok(vec![
        ("LD_PRELOAD", LIBRARY.into()),
        ("LD_LIBRARY_PATH", directory.into()),
    ])
}

/// The entry goes last, so that other preloaded libraries see the program's own arguments to
/// socket(). It is not repeated when one `ferry run` starts another.
fn appended(mut list: OsString, entry: &OsStr) -> OsString {
    if !env::split_paths(&list).any(|present| present == entry) {
        // An empty entry of LD_LIBRARY_PATH would mean the current directory.
        if !list.is_empty() {
            list.push(":");
        }
        list.push(entry);
    }
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_is_given_to_a_variable_that_would_split_it() {
        let of = |directory| entries(Path::new(directory)).ok();
        let plain = vec![("LD_PRELOAD", "/a;b/libferry-preload.so".into())];
        assert_eq!(of("/a;b"), Some(plain));
        let searched = vec![
            ("LD_PRELOAD", LIBRARY.into()),
            ("LD_LIBRARY_PATH", "/a b".into()),
        ];
        assert_eq!(of("/a b"), Some(searched));
        assert_eq!(["/a:b", "/a; b", "/$LIB"].map(of), [None, None, None]);
    }

    #[test]
    fn an_entry_goes_last_and_only_once() {
        let to = |list: &str| appended(list.into(), OsStr::new("/f.so"));
        let expected = ["/f.so", "a b:/f.so", "/f.so:a"];
        assert_eq!(["", "a b", "/f.so:a"].map(to), expected);
    }
}
