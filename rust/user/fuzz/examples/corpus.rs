// SPDX-License-Identifier: GPL-2.0

//! Puts each target's sample where cargo-fuzz looks for its corpus.

use std::{fs, io, path::Path};

fn main() -> io::Result<()> {
    for target in ferry_fuzz::targets() {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
        let directory = corpus.join(target.name);
        fs::create_dir_all(&directory)?;
        fs::write(directory.join("sample"), target.sample)?;
    }
    Ok(())
}
