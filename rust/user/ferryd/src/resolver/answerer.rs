// SPDX-License-Identifier: GPL-2.0

//! Answering the kernel's questions, and withdrawing the answers that no longer hold.

use std::sync::{Arc, Mutex};

use ferry_netlink::{Answer, Errno, Query, Question, Result, Topic};
use tokio::task;

use super::{answer_table::AnswerTable, socket::ResolverSocket};
use crate::{
    daemon::Daemon,
    dispatch, lock,
    logging::{self, Throttle},
    shares::{Account, Waiter},
    stats::Stat,
};

/// How many answers are revalidated before the task yields to the questions that wait.
const REVALIDATE_BATCH: usize = 256;

static REFUSALS: Throttle = Throttle::new(10);

/// What the tasks that answer and revalidate share. The `Resolver` has one instance, and only the
/// main thread uses it.
pub struct Answerer {
    daemon: Arc<Daemon>,
    socket: Arc<ResolverSocket>,
    table: Mutex<AnswerTable>,
}

impl Answerer {
    pub fn new(daemon: Arc<Daemon>, socket: Arc<ResolverSocket>) -> Self {
        Self {
            daemon,
            socket,
            table: Mutex::default(),
        }
    }

    /// The task of one question: asks the providers, and sends the kernel the answer or the errno.
    pub async fn answer(self: Arc<Self>, Question { id, query }: Question) {
        let (daemon, destination) = (&self.daemon, &query.destination);
        let waiter = daemon.shares.waiters.find(destination);
        let account = waiter.as_ref().map_or(Account::ROOT, Waiter::account);
        let answer = self.look_up(&query, waiter.as_ref(), account).await;
        logging::debug_for(account, format_args!("{destination}: {answer:?}"));
        let targets = answer.iter().flat_map(Answer::targets);
        daemon.shares.waiters.add_targets(destination, targets);

        let answer = answer.map_err(|error| error.errno());
        daemon.stats.add(Stat::Answers, answer.is_ok().into());
        match self.socket.call(|client| client.answer(id, &answer)) {
            Err(error) if error.is(Errno::ENOENT) => daemon.stats.count(Stat::Late),
            Err(error) if error.is(Errno::EINVAL) => {
                REFUSALS.warn(format_args!(
                    "the kernel refused the answer for {destination}: {error}"
                ));
                // Decline the question, so that its query does not wait for the deadline.
                let refusal = Err(Errno::EINVAL);
                self.socket.call(|client| client.answer(id, &refusal)).ok();
            }
            Err(error) => logging::debug_for(
                account,
                format_args!("cannot answer for {destination}: {error}"),
            ),
            Ok(()) => {}
        }
    }

    /// Asks the providers, and records the answer in the table.
    async fn look_up(
        &self,
        query: &Query,
        waiter: Option<&Waiter>,
        account: Account,
    ) -> Result<Answer> {
        let daemon = &self.daemon;
        loop {
            let (setup, ports) = (daemon.setup(), daemon.kernel.ports());
            let fingerprint = dispatch::fingerprint(&setup.providers, &ports, query);
            let answer = dispatch::answer(&setup.providers, &ports, query, waiter).await;
            // If a reload or an event came during the lookup, ask again. Their withdrawals are
            // over, so nothing would withdraw an answer that they have made wrong.
            let current = || dispatch::fingerprint(&setup.providers, &daemon.kernel.ports(), query);
            if !Arc::ptr_eq(&setup, &daemon.setup()) || fingerprint != current() {
                continue;
            }
            // Errors and paths need no entry: the kernel soon forgets an error, and invalidates a
            // port's paths itself.
            let mut answer = answer?;
            if Topic::of(&query.destination) != Topic::Paths {
                answer.lifetime =
                    lock(&self.table).record(account, query, &ports, fingerprint, answer.lifetime);
            }
            return Ok(answer);
        }
    }

    /// Withdraws the answers that a change of the ports, or a file that has appeared, has made
    /// wrong.
    pub async fn revalidate(self: Arc<Self>) {
        let keys = lock(&self.table).keys();
        for batch in keys.chunks(REVALIDATE_BATCH) {
            let (setup, ports) = (self.daemon.setup(), self.daemon.kernel.ports());
            for &key in batch {
                let wrong = lock(&self.table).revalidate(key, &setup.providers, &ports);
                let Some(wrong) = wrong else { continue };
                match self.socket.call(|client| client.withdraw(&wrong)) {
                    Ok(()) => self.daemon.stats.count(Stat::Withdrawn),
                    Err(error) => REFUSALS.warn(format_args!("cannot withdraw {wrong}: {error}")),
                }
            }
            task::yield_now().await;
        }
    }

    /// Empties the table, for when the kernel drops all that it was told.
    pub fn forget(&self) {
        *lock(&self.table) = AnswerTable::default();
    }
}
