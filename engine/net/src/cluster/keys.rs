//! Keys for mutual TLS: a key for each store, one for clients, and the authorities that signed
//! them.
//!
//! An authority's private key is never stored, so stores that are added later get a new authority.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bpb_core::{Error, PathContext, Result};
use bpb_wire::StoreId;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;

use super::update::StagedFiles;

const AUTHORITY_FILE: &str = "authority.crt";
/// The permissions of a key file, which only its owner may access.
const KEY_MODE: u32 = 0o600;
const ALPN: &[u8] = b"bpb";
/// The bytes that precede the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410).
const ED25519_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

type AnyError = Box<dyn std::error::Error>;

/// Returns the name in a store's certificate. It is not a host name, so a store may change hosts.
pub(crate) fn format_store_name(store: StoreId) -> String {
    format!("store-{}", store.0)
}

fn format_subject_name(store: Option<StoreId>) -> String {
    store.map_or_else(|| "client".to_owned(), format_store_name)
}

fn get_key_path(directory: &Path, store: Option<StoreId>) -> PathBuf {
    directory.join(format_subject_name(store) + ".key")
}

pub(super) fn has_store_key(directory: &Path, store: StoreId) -> bool {
    get_key_path(directory, Some(store)).exists()
}

pub(super) fn read_client_secret(directory: &Path) -> Result<Vec<u8>> {
    let path = get_key_path(directory, None);
    fs::read(&path).with_path(&path)
}

/// Returns 16 hexadecimal digits of the hash of the first authority, which no resize changes.
pub(super) fn read_cluster_id(directory: &Path) -> Result<String> {
    let path = directory.join(AUTHORITY_FILE);
    let authority = CertificateDer::from_pem_slice(&fs::read(&path).with_path(&path)?)
        .map_err(|error| describe_bad_key(&path, error.into()))?;
    Ok(blake3::hash(&authority).to_hex()[..16].to_owned())
}

/// Stages the keys of a new cluster: one for each of `stores`, and one for clients.
pub(super) fn stage_initial_keys(
    update: &mut StagedFiles,
    directory: &Path,
    stores: impl Iterator<Item = StoreId>,
) -> Result<()> {
    stage_keys(update, directory, "", &Vec::from_iter(stores.map(Some).chain([None])))
}

/// Stages a key for each of `stores`. Every existing key stays valid.
pub(super) fn stage_added_keys(
    update: &mut StagedFiles,
    directory: &Path,
    stores: &[StoreId],
) -> Result<()> {
    let path = directory.join(AUTHORITY_FILE);
    let authorities = fs::read_to_string(&path).with_path(&path)?.trim_end().to_owned() + "\n";
    stage_keys(update, directory, &authorities, &Vec::from_iter(stores.iter().copied().map(Some)))
}

/// Stages a new authority after `authorities`, and then a key that it signs for each of `subjects`.
fn stage_keys(
    update: &mut StagedFiles,
    directory: &Path,
    authorities: &str,
    subjects: &[Option<StoreId>],
) -> Result<()> {
    let issue_certificates = || -> Result<Vec<(PathBuf, String)>, rcgen::Error> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params
            .distinguished_name
            .push(DnType::CommonName, format!("BPB cluster {:016x}", rand::random::<u64>()));
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let mut files =
            vec![(directory.join(AUTHORITY_FILE), authorities.to_owned() + &authority.pem())];
        for &store in subjects {
            let mut params = CertificateParams::new([format_subject_name(store)])?;
            params.distinguished_name.push(DnType::CommonName, format_subject_name(store));
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
            params.extended_key_usages.extend(store.map(|_| ExtendedKeyUsagePurpose::ServerAuth));
            let key = KeyPair::generate()?;
            let certificate = params.signed_by(&key, &authority)?;
            files.push((get_key_path(directory, store), certificate.pem() + &key.serialize_pem()));
        }
        Ok(files)
    };
    let files = issue_certificates().map_err(|error| {
        Error::invalid_path(directory, format!("cannot generate keys: {error}"))
    })?;
    files.iter().try_for_each(|(path, text)| update.stage_file(path, text, KEY_MODE))
}

fn describe_bad_key(path: &Path, error: AnyError) -> Error {
    Error::invalid_path(path, format!("not a key from `bpb cluster init`: {error}"))
}

/// One key, as TLS 1.3 configurations for the client side and the server side of a connection.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) client: Arc<rustls::ClientConfig>,
    pub(crate) server: Arc<rustls::ServerConfig>,
}

impl Credentials {
    pub(super) fn load(directory: &Path, store: Option<StoreId>) -> Result<Self> {
        let authority_path = directory.join(AUTHORITY_FILE);
        let key_path = get_key_path(directory, store);
        let authority = fs::read(&authority_path).with_path(&authority_path)?;
        let key = fs::read(&key_path).with_path(&key_path)?;
        let load_roots = || {
            build_root_store(CertificateDer::pem_slice_iter(&authority).collect::<Result<_, _>>()?)
        };
        let roots = load_roots().map_err(|error| describe_bad_key(&authority_path, error))?;
        let build_credentials = || {
            Self::new(
                roots,
                CertificateDer::from_pem_slice(&key)?,
                PrivateKeyDer::from_pem_slice(&key)?,
            )
        };
        build_credentials().map_err(|error| describe_bad_key(&key_path, error))
    }

    /// Derives a certificate for `name` from `secret`. It trusts every process with the same
    /// secret.
    pub fn from_secret(secret: &[u8], name: &str) -> Self {
        let derive_credentials = || {
            let seed = blake3::derive_key("BPB 2027-01-02 key from a shared secret", secret);
            let key = PrivateKeyDer::Pkcs8([ED25519_PREFIX, &seed].concat().into());
            let certificate =
                CertificateParams::new([name.into()])?.self_signed(&KeyPair::try_from(&key)?)?;
            Self::new(build_root_store(vec![certificate.der().clone()])?, certificate.into(), key)
        };
        derive_credentials().expect("any 32 bytes are a key")
    }

    fn new(
        roots: Arc<RootCertStore>,
        certificate: CertificateDer<'static>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, AnyError> {
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, and peers use X25519"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let versions = [&rustls::version::TLS13];
        let mut client = rustls::ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(vec![certificate.clone()], key.clone_key())?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
        let mut server = rustls::ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate], key)?;
        client.alpn_protocols = vec![ALPN.to_vec()];
        server.alpn_protocols = vec![ALPN.to_vec()];
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }
}

fn build_root_store(authorities: Vec<CertificateDer<'_>>) -> Result<Arc<RootCertStore>, AnyError> {
    if authorities.is_empty() {
        return Err("the file has no certificate".into());
    }
    let mut roots = RootCertStore::empty();
    for authority in authorities {
        roots.add(authority)?;
    }
    Ok(Arc::new(roots))
}
