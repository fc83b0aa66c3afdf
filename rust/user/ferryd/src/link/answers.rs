// SPDX-License-Identifier: GPL-2.0

//! Answering the kernel's questions, and taking back the answers that no longer hold.

use std::sync::{Arc, Mutex};

use ferry_netlink::{
    path::Query,
    resolver::{Answer, Question, Topic},
    Errno, Result,
};
use log::Level;
use tokio::task;

use super::{channel::Channel, given::Given};
use crate::{
    daemon::Daemon,
    fair::{Account, Sponsor},
    lock,
    logging::{self, Throttle},
    stats::Stat,
    steering,
};

/// Reviewed at a stretch, while questions wait.
const REVIEW_BATCH: usize = 256;

static REFUSALS: Throttle = Throttle::new(10);

pub struct Answers {
    daemon: Arc<Daemon>,
    channel: Arc<Channel>,
    given: Mutex<Given>,
}

impl Answers {
    pub fn new(daemon: Arc<Daemon>, channel: Arc<Channel>) -> Self {
        Self {
            daemon,
            channel,
            given: Mutex::default(),
        }
    }

    pub async fn answer(self: Arc<Self>, Question { id, query }: Question) {
        let (daemon, destination) = (&self.daemon, &query.destination);
        let sponsor = daemon.shares.sponsors.find(destination);
        let account = sponsor.as_ref().map_or(Account::ROOT, Sponsor::account);
        let answer = self.look_up(&query, sponsor.as_ref(), account).await;
        logging::debug_for(account, format_args!("{destination}: {answer:?}"));
        let targets = answer.iter().flat_map(Answer::targets);
        daemon.shares.sponsors.pass_on(destination, targets);

        let answer = answer.map_err(|error| error.errno());
        daemon.stats.add(Stat::Answers, answer.is_ok().into());
        match self.channel.call(|client| client.answer(id, &answer)) {
            Err(error) if error.errno() == Errno::ENOENT => daemon.stats.count(Stat::Late),
            Err(error) if error.errno() == Errno::EINVAL => {
                REFUSALS.log(
                    Level::Warn,
                    format_args!("the kernel refused the answer for {destination}: {error}"),
                );
                // Spares the asker the wait for the deadline, if the question still stands.
                self.channel
                    .call(|client| client.answer(id, &Err(Errno::EINVAL)))
                    .ok();
            }
            Err(error) => logging::debug_for(
                account,
                format_args!("cannot answer for {destination}: {error}"),
            ),
            Ok(()) => {}
        }
    }

    async fn look_up(
        &self,
        query: &Query,
        sponsor: Option<&Sponsor>,
        account: Account,
    ) -> Result<Answer> {
        let daemon = &self.daemon;
        loop {
            let (setup, ports) = (daemon.setup(), daemon.kernel.ports());
            let grounds = steering::grounds(&setup.providers, &ports, query);
            let answer = steering::answer(&setup.providers, &ports, query, sponsor).await;
            // An answer from before a reload or an event would outlive their withdrawals.
            if !Arc::ptr_eq(&setup, &daemon.setup())
                || grounds != steering::grounds(&setup.providers, &daemon.kernel.ports(), query)
            {
                continue;
            }
            // The kernel soon forgets a refusal, and sees to a port's paths itself.
            let mut answer = answer?;
            if Topic::of(&query.destination) != Topic::Paths {
                answer.lifetime =
                    lock(&self.given).record(account, (query, &ports), grounds, answer.lifetime);
            }
            return Ok(answer);
        }
    }

    /// Withdraws the answers that the ports, or a file that came late, have made wrong.
    pub async fn review(self: Arc<Self>) {
        let keys = lock(&self.given).keys();
        for batch in keys.chunks(REVIEW_BATCH) {
            let (setup, ports) = (self.daemon.setup(), self.daemon.kernel.ports());
            for &key in batch {
                let Some(wrong) = lock(&self.given).review(key, &setup.providers, &ports) else {
                    continue;
                };
                match self.channel.call(|client| client.withdraw(&wrong)) {
                    Ok(()) => self.daemon.stats.count(Stat::Withdrawn),
                    Err(error) => REFUSALS.log(
                        Level::Warn,
                        format_args!("cannot withdraw {wrong}: {error}"),
                    ),
                }
            }
            task::yield_now().await;
        }
    }

    /// The kernel has dropped all that it was told.
    pub fn forget(&self) {
        *lock(&self.given) = Given::default();
    }
}
