//! The faults of drivers, and the workaround for each. Nothing else asks whose device it is.

use super::sys::ibv_device_attr;
use crate::{Error, Result, error::invalid};
use std::{ops::RangeInclusive, str::FromStr};

bitflags::bitflags! {
    /// A set of workarounds. Their public names are these, in lower case.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Quirks: u32 {
        const HEADER_IN_BODY = 1;
        const AVOID_IMMEDIATE_DATA = 1 << 1;
        const UNCHAIN_EMPTY_REQUESTS = 1 << 2;
        const AVOID_INLINE_DATA = 1 << 3;
        const AVOID_WINDOWS = 1 << 4;
        const REFUSE_ZERO_GUID = 1 << 5;
        const BIND_WHEN_IDLE = 1 << 6;
        const AVOID_EMPTY_READS = 1 << 7;
        const PAD_EMPTY_REQUESTS = 1 << 8;
        const SIGNAL_LONG_REQUESTS = 1 << 9;
        const SKIP_QUEUE_OFFSET = 1 << 10;
        const SWAP_READ_DEPTHS = 1 << 11;
        const SEND_ERROR_IS_FLUSH = 1 << 12;
        const SEPARATE_READS = 1 << 13;
        const WHOLE_WINDOWS = 1 << 14;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Driver {
    Broadcom,
    Intel,
    Mlx5,
    SoftIwarp,
    SoftRoce,
    Other,
}

impl Driver {
    fn of(limits: &ibv_device_attr) -> Self {
        match (limits.vendor_id, limits.vendor_part_id) {
            (0x14e4, _) => Self::Broadcom,
            (0x8086, _) => Self::Intel,
            // ConnectX-3 has another driver.
            (0x02c9 | 0x15b3, 0x1002..=0x1010) => Self::Other,
            (0x02c9 | 0x15b3, _) => Self::Mlx5,
            (0x62_6d74, _) => Self::SoftIwarp,
            (0xff_ffff, _) => Self::SoftRoce,
            _ => Self::Other,
        }
    }
}

struct Row {
    quirk: Quirks,
    drivers: &'static [Driver],
    /// Releases of rdma-core.
    versions: RangeInclusive<u32>,
    fault: &'static str,
}

/// For faults of the kernel, and for workarounds so cheap that a vendor's own build of its driver
/// should get them whatever library it runs under.
const ANY: RangeInclusive<u32> = 0..=u32::MAX;

const TABLE: &[Row] = &[
    Row {
        quirk: Quirks::HEADER_IN_BODY,
        drivers: &[Driver::Broadcom, Driver::Intel],
        versions: ANY,
        fault: "some versions mishandle a send that is only immediate data",
    },
    Row {
        quirk: Quirks::AVOID_IMMEDIATE_DATA,
        drivers: &[Driver::Intel],
        versions: 37..=43,
        fault: "a send with immediate data is received as if it were a WRITE",
    },
    Row {
        quirk: Quirks::UNCHAIN_EMPTY_REQUESTS,
        drivers: &[Driver::Broadcom],
        versions: ANY,
        fault: "in some versions an empty request takes the length of the one before it in a chain",
    },
    Row {
        quirk: Quirks::AVOID_INLINE_DATA,
        drivers: &[Driver::Broadcom],
        versions: 47..=56,
        fault: "inline data can be corrupted",
    },
    // Also on any device that fails to allocate one.
    Row {
        quirk: Quirks::AVOID_WINDOWS,
        drivers: &[Driver::Mlx5],
        versions: 0..=40,
        fault: "memory windows are advertised, but cannot be allocated or safely bound",
    },
    // On any device whose node GUID is 0.
    Row {
        quirk: Quirks::REFUSE_ZERO_GUID,
        drivers: &[],
        versions: ANY,
        fault: "librdmacm cannot use a device whose node GUID is 0",
    },
    Row {
        quirk: Quirks::BIND_WHEN_IDLE,
        drivers: &[Driver::SoftRoce],
        versions: ANY,
        fault: "binding a window beside other requests fails when a packet is sent again",
    },
    Row {
        quirk: Quirks::SEPARATE_READS,
        drivers: &[Driver::SoftRoce],
        versions: ANY,
        fault: "a READ beside other requests can succeed with bytes missing when packets are lost",
    },
    Row {
        quirk: Quirks::WHOLE_WINDOWS,
        drivers: &[Driver::SoftRoce],
        versions: ANY,
        fault: "a window over a part of a region opens all of it",
    },
    Row {
        quirk: Quirks::AVOID_EMPTY_READS,
        drivers: &[Driver::SoftIwarp],
        versions: ANY,
        fault: "an empty READ ends the connection if the peer is sending",
    },
    Row {
        quirk: Quirks::PAD_EMPTY_REQUESTS,
        drivers: &[Driver::SoftIwarp],
        versions: ANY,
        fault: "a receive without segments is refused, and such a READ takes a stale one",
    },
    Row {
        quirk: Quirks::SIGNAL_LONG_REQUESTS,
        drivers: &[Driver::SoftIwarp],
        versions: ANY,
        fault: "TCP reads the pages of a long unsignalled request after later ones have completed",
    },
    Row {
        quirk: Quirks::SKIP_QUEUE_OFFSET,
        drivers: &[Driver::SoftIwarp],
        versions: ANY,
        fault: "a queue that is mapped at the offset 0x90000 cannot be created",
    },
    Row {
        quirk: Quirks::SWAP_READ_DEPTHS,
        drivers: &[Driver::SoftIwarp],
        versions: ANY,
        fault: "the two READ depths are reported in each other's place",
    },
    Row {
        quirk: Quirks::SEND_ERROR_IS_FLUSH,
        drivers: &[Driver::SoftIwarp],
        versions: ANY,
        fault: "a send that meets the peer's reset is reported as a local error",
    },
];

impl Row {
    fn name(&self) -> String {
        let names = self.quirk.iter_names();
        names.map(|(name, _)| name.to_lowercase()).collect()
    }
}

impl Quirks {
    /// What a device needs under this release of rdma-core. An unknown one may have any fault.
    pub(super) fn of(limits: &ibv_device_attr, version: Option<u32>) -> Self {
        let driver = Driver::of(limits);
        let mut quirks: Self = (TABLE.iter())
            .filter(|row| row.drivers.contains(&driver))
            .filter(|row| version.is_none_or(|version| row.versions.contains(&version)))
            .map(|row| row.quirk)
            .collect();
        quirks.set(Self::REFUSE_ZERO_GUID, limits.node_guid == 0);
        quirks
    }

    pub(super) fn with(self, overrides: Overrides) -> Self {
        self.union(overrides.on).difference(overrides.off)
    }

    pub(super) fn describe(self) -> Vec<Workaround> {
        let rows = TABLE.iter().filter(|row| self.contains(row.quirk));
        rows.map(|row| Workaround {
            name: row.name(),
            fault: row.fault,
        })
        .collect()
    }
}

/// A way around a fault of a driver.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workaround {
    /// Its name in [`Overrides`].
    pub name: String,
    /// What would happen without it.
    pub fault: &'static str,
}

impl Workaround {
    /// Every workaround that there is.
    pub fn all() -> Vec<Self> {
        Quirks::all().describe()
    }
}

/// [`Workaround`]s to force on or off, for [`Device::open_with`](crate::Device::open_with).
///
/// It is parsed from names, each with an optional `=on` or `=off`, between commas. Case does not
/// matter, and `-` is as good as `_`.
///
/// ```
/// let overrides: rdma_core::Overrides = "avoid_inline_data, avoid_windows=off".parse()?;
/// # Ok::<(), rdma_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    on: Quirks,
    off: Quirks,
}

impl FromStr for Overrides {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut overrides = Self::default();
        let items = text.split([',', ';']).map(str::trim);
        for item in items.filter(|item| !item.is_empty()) {
            let bad = |valid| Error::new(format_args!("force workaround {item:?}"), invalid(valid));
            let (name, switch) = item.split_once('=').unwrap_or((item, "on"));
            let name = name.trim().to_uppercase().replace('-', "_");
            let quirk = Quirks::from_name(&name).ok_or_else(|| {
                let names: Vec<_> = TABLE.iter().map(Row::name).collect();
                bad(format!("valid values are {}", names.join(", ")))
            })?;
            let on = humanbool::parse(&switch.trim().to_lowercase())
                .map_err(|_| bad("valid values are on and off".into()))?;
            overrides.on.set(quirk, on);
            overrides.off.set(quirk, !on);
        }
        Ok(overrides)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quirks(vendor_id: u32, vendor_part_id: u32, version: Option<u32>) -> Quirks {
        let limits = ibv_device_attr {
            vendor_id,
            vendor_part_id,
            node_guid: 1,
            ..Default::default()
        };
        Quirks::of(&limits, version)
    }

    #[test]
    fn a_workaround_covers_the_affected_releases_and_an_unknown_one() {
        for (vendor, quirk, first, last) in [
            (0x8086, Quirks::AVOID_IMMEDIATE_DATA, 37, 43),
            (0x14e4, Quirks::AVOID_INLINE_DATA, 47, 56),
            (0x02c9, Quirks::AVOID_WINDOWS, 20, 40),
        ] {
            let covers = |version| quirks(vendor, 0x1017, version).contains(quirk);
            let covered = (20..70).filter(|&version| covers(Some(version)));
            assert!(covered.eq(first..=last) && covers(None), "{quirk:?}");
        }
        assert_eq!(quirks(0x02c9, 0x1003, Some(39)), Quirks::empty());
        assert_eq!(quirks(0x1234, 0, None), Quirks::empty());
    }

    #[test]
    fn every_workaround_can_be_forced_either_way() {
        assert_eq!(TABLE.len(), Quirks::all().iter().count());
        for row in TABLE {
            let (on, off) = (row.name(), format!("{}=off", row.name()));
            assert_eq!(Quirks::empty().with(on.parse().unwrap()), row.quirk);
            assert_eq!(Quirks::all().with(off.parse().unwrap()), !row.quirk);
        }
    }

    #[test]
    fn overrides_are_read_as_people_type_them() {
        let text = " Avoid-Windows = No ,bind_when_idle=0;, BIND_WHEN_IDLE=true,";
        let (on, off) = (Quirks::BIND_WHEN_IDLE, Quirks::AVOID_WINDOWS);
        assert_eq!(text.parse::<Overrides>().unwrap(), Overrides { on, off });
        for (text, valid) in [("windows", "avoid_windows"), ("avoid_windows=2x", "on and")] {
            let message = text.parse::<Overrides>().unwrap_err().to_string();
            assert!(
                message.contains(text) && message.contains(valid),
                "{message}"
            );
        }
    }
}
