//! The cache's priorities and resident set, saved in sled so that a restarted store starts warm.
//!
//! They are only hints: any mixture of old and new records is safe, and an unreadable database is
//! deleted.

use std::panic::catch_unwind;
use std::path::Path;

use bytemuck::{cast_slice, pod_collect_to_vec};
use fixedbitset::FixedBitSet;
use half::bf16;

use super::policy::InitialCacheState;

const PAGES_PER_RECORD: usize = 1 << 12;
/// Records written between flushes, which bounds sled's memory.
const RECORDS_PER_FLUSH: usize = 128;
const FINGERPRINT_KEY: &[u8] = b"stamp";

/// The database in which one store saves its cache state.
pub struct WarmState {
    database: sled::Db,
    /// Identifies the page layout and the workload that the records are valid for.
    fingerprint: Vec<u8>,
    batch_bytes: u64,
}

fn open_database(directory: &Path) -> sled::Result<sled::Db> {
    sled::Config::new().path(directory).cache_capacity(1 << 20).flush_every_ms(None).open()
}

impl WarmState {
    /// Opens the database in `directory`, and recreates it if it is unreadable. Also returns the
    /// state that was saved with the same `fingerprint`, if any. Returns `None`, after logging a
    /// warning, if no database can be opened.
    pub fn open(
        directory: &Path,
        fingerprint: Vec<u8>,
        page_count: usize,
    ) -> Option<(Self, Option<InitialCacheState>)> {
        let try_open = || {
            let state = Self {
                database: open_database(directory)?,
                fingerprint: fingerprint.clone(),
                batch_bytes: 0,
            };
            let saved = state.load(page_count)?;
            sled::Result::Ok((state, saved))
        };
        // sled panics on some kinds of corruption.
        let try_open = || {
            catch_unwind(try_open)
                .map_err(|_| "the database is corrupt".to_owned())?
                .map_err(|error| error.to_string())
        };
        let result = try_open().or_else(|reason| {
            tracing::warn!(
                "starting cold: cannot read the cache state in {}: {reason}",
                directory.display()
            );
            let _ = std::fs::remove_dir_all(directory);
            try_open()
        });
        result
            .inspect_err(|reason| {
                tracing::warn!("cannot open the cache state in {}: {reason}", directory.display())
            })
            .ok()
    }

    /// Sets the expected memory of one batch, which is saved with the fingerprint.
    pub fn with_batch_bytes(self, batch_bytes: u64) -> Self {
        Self { batch_bytes, ..self }
    }

    fn load(&self, page_count: usize) -> sled::Result<Option<InitialCacheState>> {
        let saved = self.database.get(FINGERPRINT_KEY)?.unwrap_or_default();
        let Some((&batch_bytes, _)) =
            saved.split_first_chunk().filter(|(_, fingerprint)| **fingerprint == self.fingerprint)
        else {
            return Ok(None);
        };
        let mut priorities = Vec::with_capacity(page_count);
        let mut resident_set = FixedBitSet::with_capacity(page_count);
        for first_page in (0..page_count).step_by(PAGES_PER_RECORD) {
            let record: Vec<bf16> = pod_collect_to_vec(
                &self.database.get(first_page.to_be_bytes())?.unwrap_or_default(),
            );
            if record.len() != PAGES_PER_RECORD.min(page_count - first_page)
                || !record.iter().all(|value| value.is_finite())
            {
                return Ok(None);
            }
            resident_set.extend(
                (first_page..)
                    .zip(&record)
                    .filter(|(_, value)| value.is_sign_negative())
                    .map(|(page, _)| page),
            );
            priorities.extend(record.iter().map(|value| value.to_f32().abs()));
        }
        Ok(Some(InitialCacheState {
            priorities,
            resident_set: Some(resident_set),
            batch_bytes: u64::from_le_bytes(batch_bytes),
        }))
    }

    /// Saves each page's priority, negated if the page is in `resident_set`. `priorities` may be
    /// empty. Errors are only logged.
    pub fn save(&self, priorities: &[f32], resident_set: &FixedBitSet) {
        let try_save = || {
            for (index, first_page) in (0..resident_set.len()).step_by(PAGES_PER_RECORD).enumerate()
            {
                let encode_page = |page| {
                    bf16::from_f32(
                        priorities.get(page).unwrap_or(&0f32).copysign(if resident_set[page] {
                            -1.0
                        } else {
                            1.0
                        }),
                    )
                };
                let record = Vec::from_iter(
                    (first_page..resident_set.len().min(first_page + PAGES_PER_RECORD))
                        .map(encode_page),
                );
                self.database.insert(first_page.to_be_bytes(), cast_slice::<_, u8>(&record))?;
                if index % RECORDS_PER_FLUSH == 0 {
                    self.database.flush()?;
                }
            }
            self.database.insert(
                FINGERPRINT_KEY,
                [&self.batch_bytes.to_le_bytes()[..], &self.fingerprint].concat(),
            )?;
            self.database.flush()
        };
        if let Err(error) = try_save() {
            tracing::warn!("cannot save the cache state: {error}");
        }
    }
}
