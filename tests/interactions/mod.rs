//! Eight features can meet on one entry. Each pair meets here in its most hostile order.
//!
//! A test is named after its features. It runs twice: `inline`, with the mount's background threads
//! stopped, and `threaded`. It ends in [`world::World::check`], which compares the entry, the usage,
//! the counters and the events. *Repair* includes refreshing a name, *loading* includes fetching an
//! object, and an *update* retargets a name or records a use. No two exclude each other.
//!
//! | Pair | Held open | Meanwhile | Outcome |
//! |---|---|---|---|
//! | eviction, expiry | `gc` has chosen an expired lease | It is renewed | Lease and object stay |
//! | eviction, repair | `gc` is about to unlink a damaged copy | It is quarantined | It leaves once |
//! | eviction, loading | A result is stored, its name not yet | `gc` empties the cache | Both arrive |
//! | eviction, write | `gc` is about to unlink | The same bytes are closed | Published anew |
//! | eviction, update | `gc` has chosen an entry | It is retargeted | It stays |
//! | eviction, size | `gc` has chosen an object | A growing file evicts it | It leaves once |
//! | eviction, events | `gc` has chosen an object | `rm`, then `put` | One cause; the new copy stays |
//! | expiry, repair | A refresh has its answer | The ref expires | Absent |
//! | expiry, loading | A load has its answer | The ref is set, expires and is cleared | Absent |
//! | expiry, write | `--if-absent` has seen an expired ref | Another does too | One wins |
//! | expiry, update | `gc` has chosen an expired ref | It is retargeted | It stays, for good |
//! | expiry, size | A lease has refused a file room | It expires | The file grows |
//! | expiry, events | `rm` has seen a lease expired | A renewal begins | One removal; no lease |
//! | repair, loading | A reader has found damage | Another fetches the object | One fetch, which stays |
//! | repair, write | `verify` has found damage | The right bytes are put | They stay |
//! | repair, update | A refresh has its answer | The ref is moved away and back | It is discarded |
//! | repair, size | A replacement is too long | `verify` recounts | Still counted; published when cut |
//! | repair, events | `verify` has found damage | Another repairs it | One event |
//! | loading, write | `--if-absent` has seen a miss | The ref is loaded | The write fails |
//! | loading, update | A load has its answer | The ref is set and retargeted | It is discarded |
//! | loading, size | A fetch is staged | A file wants its room | `ENOSPC` until it is done |
//! | loading, events | A fetch is staged | The object is put | One arrival |
//! | write, update | `--if` has seen its value | The ref is retargeted | The write fails |
//! | write, size | A close has hashed its file | A duplicate truncates it | `EPERM` |
//! | write, events | A `put` has seen no copy | Wrong bytes, then right ones | One event of each |
//! | update, size | A growing file has chosen a victim | That is used | The next goes |
//! | update, events | A ref is being uploaded | It is retargeted | Two uploads, in order |
//! | size, events | A close has failed | The file is cut, or grows | Only the last verdict is logged |
//!
//! The five triples are those in which an entry comes back to a state that looks like the one
//! that a held operation saw, or in which all the room is spoken for:
//!
//! | Triple | Held open | Meanwhile | Outcome |
//! |---|---|---|---|
//! | eviction, repair, loading | `gc` has chosen a damaged copy | It is fetched anew | That stays |
//! | eviction, repair, write | `verify` has found damage | `gc`, then `put` | The new copy stays |
//! | eviction, loading, write | A load has its answer | The entry is written and evicted | Absent |
//! | eviction, expiry, write | `--if` has seen its value | That expires; `gc` | The write fails |
//! | eviction, write, size | A close relies on the stored copy | A file wants its room | `ENOSPC` |
//!
//! Scopes, removals, saves and trees each meet the feature that could undo them:
//!
//! | Pair | Held open | Meanwhile | Outcome |
//! |---|---|---|---|
//! | removal, loading | A load has a save | The key is saved and removed | A miss |
//! | purge, loading | A load has a save | Its scope is purged | A miss |
//! | removal, eviction | `gc` has chosen a part | The key is removed | It is not loaded again |
//! | scope, loading | A load has the save above | The job saves its own | Each scope keeps its own |
//! | save, eviction | The parts are stored, the key not yet | `gc` empties the cache | It is whole |
//! | tree, eviction | `gc` has chosen a member | The tree is opened | It is whole |

use crate::bazel::entries;

/// Makes two tests of each function.
macro_rules! both_ways {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn inline() {
                super::$scenario(&mut $crate::interactions::world::World::new(false));
            }

            #[test]
            fn threaded() {
                super::$scenario(&mut $crate::interactions::world::World::new(true));
            }
        }
    )*};
}

mod books;
mod eviction;
mod expiry;
mod keys;
mod loading;
mod repair;
mod triples;
pub mod world;
mod writes;
