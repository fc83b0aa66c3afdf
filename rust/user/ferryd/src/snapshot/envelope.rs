// SPDX-License-Identifier: GPL-2.0

//! What surrounds the content of each file: its format, its name and its signature.
//!
//! The signature covers the name, which holds the fabric, the partition and the version. So a file
//! cannot stand in for another one. Nothing is inflated or parsed before the signature is checked.

use std::path::Path;

use anyhow::{anyhow, ensure, Context, Result};
use miniz_oxide::{deflate::compress_to_vec, inflate::decompress_to_vec_with_limit};
use ring::signature::{Ed25519KeyPair, KeyPair, UnparsedPublicKey, ED25519};
use rustls_pki_types::{pem::PemObject, PrivatePkcs8KeyDer, SubjectPublicKeyInfoDer};

use super::codec::Content;
use crate::formats::{FilePosition, Input, Problems, SETTINGS_BYTES_MAX};

/// The limit on a file, and on its content once that is inflated.
pub const FILE_BYTES_MAX: usize = 16 << 20;

const MAGIC: &[u8] = b"FERRYSNP";
const FORMAT: u8 = 1;
const SIGNATURE_BYTES: usize = 64;
const COMPRESSION_LEVEL: u8 = 6;
/// What precedes the 32 bytes of an Ed25519 key in a SubjectPublicKeyInfo (RFC 8410).
const ED25519_INFO: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// The collector's key.
pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    pub fn read(file: &Path) -> Result<Self, Problems> {
        let text = Input::open(file)?.pem(SETTINGS_BYTES_MAX)?;
        let der = PrivatePkcs8KeyDer::from_pem_slice(text.as_bytes()).ok();
        let key = der.and_then(|der| {
            Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_pkcs8_der()).ok()
        });
        let cause =
            "it has no Ed25519 private key; make one with 'openssl genpkey -algorithm ed25519'";
        key.map(Self)
            .ok_or_else(|| FilePosition::file(file).problem(cause))
    }

    pub fn from_seed(seed: &[u8; 32]) -> Result<Self> {
        let key = Ed25519KeyPair::from_seed_unchecked(seed);
        key.map(Self).map_err(|error| anyhow!("{error}"))
    }

    pub fn public(&self) -> PublicKeys {
        PublicKeys(vec![self.0.public_key().as_ref().into()])
    }

    /// The bytes of the file `name`.
    pub fn seal(&self, name: &str, content: &impl Content) -> Result<Vec<u8>> {
        let content = content.encode()?;
        ensure!(content.len() <= FILE_BYTES_MAX, "{name} would be too large");
        let deflated = compress_to_vec(&content, COMPRESSION_LEVEL);
        let mut file = [MAGIC, &[FORMAT], name.as_bytes(), b"\0", &deflated].concat();
        file.extend(self.0.sign(&file).as_ref());
        Ok(file)
    }
}

/// The keys that a node trusts. There can be several, so that the collector can get a new one.
#[derive(Clone, Default, PartialEq)]
pub struct PublicKeys(Vec<Vec<u8>>);

impl PublicKeys {
    pub fn read(file: &Path) -> Result<Self, Problems> {
        let text = Input::open(file)?.pem(SETTINGS_BYTES_MAX)?;
        let infos = SubjectPublicKeyInfoDer::pem_slice_iter(text.as_bytes());
        let keys = infos.map(|info| Some(info.ok()?.strip_prefix(ED25519_INFO)?.to_vec()));
        let keys = keys
            .collect::<Option<Vec<_>>>()
            .filter(|keys| !keys.is_empty());
        let cause = "it has to hold Ed25519 public keys, as 'openssl pkey -pubout' writes them";
        keys.map(Self)
            .ok_or_else(|| FilePosition::file(file).problem(cause))
    }

    /// The content of `file`, if that is the file `name` as the collector wrote it.
    pub fn open<T: Content>(&self, name: &str, file: &[u8]) -> Result<T> {
        let (signed, signature) = file
            .split_last_chunk::<SIGNATURE_BYTES>()
            .context("it is truncated")?;
        let body = signed.strip_prefix(MAGIC).and_then(<[u8]>::split_first);
        let (&format, body) = body.context("it is not a file of a snapshot")?;
        ensure!(format == FORMAT, "it has format {format}; upgrade ferryd");
        let is_signer = |key| {
            UnparsedPublicKey::new(&ED25519, key)
                .verify(signed, signature)
                .is_ok()
        };
        ensure!(
            self.0.iter().any(is_signer),
            "it is damaged, or is signed with another key"
        );

        let mut parts = body.splitn(2, |&byte| byte == 0);
        let own_name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        ensure!(own_name == name, "it was written as {own_name}");
        let inflated =
            decompress_to_vec_with_limit(parts.next().unwrap_or_default(), FILE_BYTES_MAX);
        T::decode(&inflated.map_err(|error| anyhow!("it cannot be inflated: {error}"))?)
    }
}
