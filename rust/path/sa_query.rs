// SPDX-License-Identifier: GPL-2.0

//! Questions in ib_sa's form: a record, and a mask of the components that count.

use super::{Dest, Errand, Freshness, Hints, Question, Service};
use crate::{
    os::net::Net,
    proto::path::sa::{component, Pattern},
    rdma::{DeviceId, PathRecord, Wire},
};
use kernel::{prelude::*, sync::rcu};

impl Service {
    /// The errand for such a question. `mask` is in host order. Any context.
    pub(crate) fn sa_errand(
        &self,
        (device, port): (DeviceId, u32),
        record: &PathRecord,
        mask: u64,
    ) -> Result<Errand> {
        use component::*;
        const ENDS: u64 = DGID | SGID;
        const KEYED: u64 =
            ENDS | SERVICE_ID | TRAFFIC_CLASS | REVERSIBLE | NUMB_PATH | PKEY | QOS_CLASS;

        let guard = rcu::read_lock();
        let view = self.readable.0.view.read(&guard);
        let port = view
            .port_at(device, port)
            .filter(|it| it.wire == Wire::InfiniBand);
        let port = port.ok_or(ENODEV)?;
        if !record.is_ib() {
            return Err(EINVAL);
        }
        if !port.state.active && view.is_settled() {
            return Err(EAGAIN);
        }
        let has = |components: u64| mask & components == components;
        let is_keyed = mask & !KEYED == 0
            && has(ENDS)
            && (has(SERVICE_ID) || mask & SERVICE_ID == 0)
            && port.state.gids.contains(&record.sgid)
            && !record.dgid.is_multicast()
            && (!has(PKEY) || record.pkey() != 0 && port.partition(record.pkey()).is_some());
        if !is_keyed {
            let record = record.pack();
            return Ok(Errand::Verbatim(port.serial, Pattern { mask, record }));
        }
        let mut question = Question::new(Dest::Gid(record.dgid), Net::initial());
        let query = &mut question.query;
        (query.net, query.device, query.port) = (port.home, Some(device), port.number);
        query.sgid = record.sgid;
        query.pkey = if has(PKEY) { record.pkey() } else { 0 };
        query.reversible = has(REVERSIBLE) && record.reversible != 0;
        query.freshness = Freshness::Stock;
        query.hints = Hints {
            service_id: has(SERVICE_ID).then(|| record.service_id()),
            qos_class: has(QOS_CLASS).then(|| record.qos_class() & Hints::QOS_CLASS_MAX),
            traffic_class: has(TRAFFIC_CLASS).then_some(record.traffic_class),
        };
        Ok(Errand::Path(question))
    }
}
