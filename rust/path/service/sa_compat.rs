// SPDX-License-Identifier: GPL-2.0

//! Queries in the form that `ib_sa_path_rec_get()` takes: a record, and a mask of the record's
//! components that count.

use super::Service;
use crate::{
    path::query::{AsyncQuery, CompactDest, Freshness, OwnedQuery, Query},
    proto::path::{
        key::Hints,
        sa::{component, Pattern},
    },
    rdma::{DeviceId, PathRecord, Transport},
};
use kernel::{prelude::*, sync::rcu};

impl Service {
    /// Translates such a query. One that no cache key can express is passed to the SA verbatim.
    /// `mask` is in host order. Any context.
    pub(crate) fn query_from_sa_record(
        &self,
        device: DeviceId,
        port: u32,
        record: &PathRecord,
        mask: u64,
    ) -> Result<AsyncQuery> {
        use component::*;
        const ENDS: u64 = DGID | SGID;
        const IN_KEY: u64 =
            ENDS | SERVICE_ID | TRAFFIC_CLASS | REVERSIBLE | NUMB_PATH | PKEY | QOS_CLASS;

        let guard = rcu::read_lock();
        let view = self.cache().view_rcu(&guard);
        let port = view.port_at(device, port);
        let port = port.filter(|port| port.transport == Transport::InfiniBand);
        let port = port.ok_or(ENODEV)?;
        if !record.is_ib() {
            return Err(EINVAL);
        }
        // This is ib_sa's error for a port that has no SM.
        if !port.state.active && view.is_settled() {
            return Err(EAGAIN);
        }
        let has = |components: u64| mask & components == components;
        let fits_key = mask & !IN_KEY == 0
            && has(ENDS)
            // The service ID is two components, and a key has both or neither.
            && (has(SERVICE_ID) || mask & SERVICE_ID == 0)
            && port.state.gids.contains(&record.sgid)
            && !record.dgid.is_multicast()
            && (!has(PKEY) || record.pkey() != 0 && port.own_pkey(record.pkey()).is_some());
        if !fits_key {
            let record = record.pack();
            return Ok(AsyncQuery::Verbatim(port.serial, Pattern { mask, record }));
        }
        Ok(AsyncQuery::Path(OwnedQuery::of_stock_ulp(Query {
            device: Some(device),
            port: port.number,
            sgid: record.sgid,
            pkey: if has(PKEY) { record.pkey() } else { 0 },
            reversible: has(REVERSIBLE) && record.reversible != 0,
            freshness: Freshness::Stock,
            hints: Hints {
                service_id: has(SERVICE_ID).then(|| record.service_id()),
                qos_class: has(QOS_CLASS).then(|| record.qos_class() & Hints::QOS_CLASS_MAX),
                traffic_class: has(TRAFFIC_CLASS).then_some(record.traffic_class),
            },
            ..Query::new(CompactDest::Gid(record.dgid), port.net)
        })))
    }
}
