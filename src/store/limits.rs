//! Usage, and reserving space within the limits.

use super::Store;
use crate::config::Config;
use crate::error::{Result, err};
use crate::units::size;

/// Reservations are rounded up to this.
pub(crate) const BLOCK: u64 = 4096;

/// The limits, and where the store and its filesystem stand against them. In bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Space {
    pub usage: u64,
    /// The part of `max_size` that a long event log takes from the objects.
    pub log: u64,
    pub max_size: Option<u64>,
    pub free: u64,
    pub min_free: u64,
    /// All of the filesystem's inodes. One that makes them as it goes reports none.
    pub inodes: u64,
    pub free_inodes: u64,
}

impl Space {
    /// How much has to go before `wanted` more bytes fit.
    pub fn shortfall(&self, wanted: u64) -> u64 {
        let under = self.min_free.saturating_add(wanted).saturating_sub(self.free);
        self.over_max_size(wanted).max(under).max(self.inodes_short() * BLOCK)
    }

    pub fn over_max_size(&self, wanted: u64) -> u64 {
        self.usage.saturating_add(wanted).saturating_sub(self.max_usage())
    }

    pub fn beyond_half(&self) -> u64 {
        self.usage.saturating_sub(self.free).div_ceil(2)
    }

    /// How many more inodes should be free than are.
    fn inodes_short(&self) -> u64 {
        let spare = if self.min_free == 0 { 0 } else { (self.inodes / 20).min(10_000) };
        spare.saturating_sub(self.free_inodes)
    }

    fn max_usage(&self) -> u64 {
        self.max_size.map_or(u64::MAX, |max| max.saturating_sub(self.log))
    }

    /// The most that the store could hold, as things stand.
    pub fn capacity(&self) -> u64 {
        let by_disk = self.usage.saturating_add(self.free).saturating_sub(self.min_free);
        by_disk.min(self.max_usage())
    }

    fn check_space(&self, wanted: u64) -> Result<()> {
        match self.shortfall(wanted) {
            0 => Ok(()),
            _ => Err(err!(Full, "no space left: {}", self.obstacle(wanted))),
        }
    }

    /// Names the limit that `wanted` more bytes would break.
    fn obstacle(&self, wanted: u64) -> String {
        match self.max_size {
            Some(max) if self.over_max_size(wanted) > 0 => {
                format!(
                    "the cache uses {} of its max-size of {}",
                    size(self.usage.saturating_add(self.log)),
                    size(max)
                )
            }
            _ if self.inodes_short() > 0 => "the filesystem is running out of inodes".to_owned(),
            _ => format!(
                "the filesystem has {} free, and min-free is {}",
                size(self.free),
                size(self.min_free)
            ),
        }
    }
}

impl Store {
    pub fn staged_bytes(&self) -> u64 {
        self.shared.staged_bytes()
    }

    pub fn usage(&self) -> u64 {
        self.shared.usage()
    }

    pub fn space(&self) -> Result<Space> {
        let Config { max_size, min_free, .. } = *self.config();
        let disk = self.root.filesystem()?;
        self.mend_state();
        let usage = self.usage();
        let min_free = min_free.unwrap_or((disk.f_blocks * disk.f_frsize / 20).min(1 << 30));
        Ok(Space {
            usage,
            log: self.log_beyond_allowance(),
            max_size,
            free: self.free_space(disk.f_bavail * disk.f_frsize, usage),
            min_free,
            inodes: disk.f_files,
            free_inodes: disk.f_favail,
        })
    }

    /// With `max-size` at `auto`, how much has to go for the cache to be no larger than the free space beside
    /// it. A store that is a filesystem of its own has nobody to leave space for.
    pub fn beyond_half(&self, space: &Space) -> u64 {
        let beyond = space.beyond_half();
        if beyond > 0 && self.config().is_size_auto && !self.root.is_filesystem() {
            beyond
        } else {
            0
        }
    }

    /// Refuses a file that would not fit even if everything else went.
    pub fn check_fits(&self, bytes: u64) -> Result<()> {
        let space = self.space()?;
        let needed = reservation_for(bytes);
        if needed <= space.capacity() {
            return Ok(());
        }
        let cure = match needed > space.max_usage() {
            true => "raise max-size",
            false => "free some disk space, or lower min-free",
        };
        let (bytes, most) = (size(bytes), size(space.capacity()));
        Err(err!(Full, "no space for {bytes}: the cache can hold {most} at most; {cure}"))
    }

    pub fn check_min_free(&self) -> Result<()> {
        Space { max_size: None, ..self.space()? }.check_space(0)
    }

    /// Counts `bytes` as used, if the limits allow it. Evicts nothing.
    pub(super) fn reserve(&self, bytes: u64) -> Result<()> {
        // Look first, or others would evict for the sake of bytes that are then refused.
        let space = self.space()?;
        space.check_space(bytes)?;
        // Add, then look: of two writers that race for the last space, at least one sees the other.
        self.change_reserved(|reserved| reserved.saturating_add(bytes));
        let space = Space { usage: self.usage().saturating_sub(bytes), ..space };
        space.check_space(bytes).inspect_err(|_| self.unreserve(bytes))
    }

    pub(super) fn unreserve(&self, bytes: u64) {
        self.change_reserved(|reserved| reserved.saturating_sub(bytes));
    }
}

/// What a staged file of this size counts as. The extra block is for the directory that it joins.
pub(super) fn reservation_for(size: u64) -> u64 {
    size.div_ceil(BLOCK).saturating_add(1).saturating_mul(BLOCK)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: Space = Space {
        usage: 600,
        log: 0,
        max_size: None,
        free: 1000,
        min_free: 100,
        inodes: 0,
        free_inodes: 0,
    };

    #[test]
    fn the_tightest_limit_decides_what_has_to_go() {
        assert_eq!([900, 950].map(|wanted| ROOMY.shortfall(wanted)), [0, 50]);
        let limited = Space { max_size: Some(800), log: 50, ..ROOMY };
        assert_eq!((limited.shortfall(200), limited.capacity(), ROOMY.capacity()), (50, 750, 1500));
        assert_eq!(Space { inodes: 200, free_inodes: 7, ..ROOMY }.shortfall(0), 3 * BLOCK);
    }

    #[test]
    fn the_default_size_leaves_as_much_free_as_it_takes() {
        assert_eq!([1000, 600, 200].map(|free| Space { free, ..ROOMY }.beyond_half()), [0, 0, 200]);
    }
}
