// SPDX-License-Identifier: GPL-2.0

//! What the providers answer, asked as the kernel asks them.

use std::sync::Arc;

use ferry_netlink::PathRecord;
use tokio::{io::AsyncWriteExt, net::UnixListener, sync::mpsc};

use super::*;
use crate::{
    acm::message::{AcmAddress, AcmMessage, AcmRequest, HEADER_BYTES},
    shares::{Account, Pool, WAITS},
    testing::{gid, gids_of, infiniband, name, ConfigDir},
};

fn member_of(pkeys: &[u16], port: Port) -> Port {
    Port {
        pkeys: pkeys.into(),
        ..port
    }
}

/// The GUIDs and the P_Key of the answer for a name in a partition.
async fn ask(
    providers: &[ConfiguredProvider],
    ports: &[Port],
    text: &str,
    pkey: Option<u16>,
) -> Option<(Vec<u64>, Option<u16>)> {
    let mut query = name(text);
    query.hints.pkey = pkey;
    let answer = answer(providers, ports, &query, None).await.ok()?;
    let guids = answer.targets().map(|target| target.gid().guid());
    Some((guids.collect(), answer.pkey))
}

#[tokio::test]
async fn a_hosts_file_gives_the_gids_of_one_section() {
    let hosts = "[pkey=9]\na fe80::9\nb fe80::9\n[pkey=2]\na fe80::2\n[]\na fe80::1\n\
                 [pkey=8002]\na fe80::3\nc fe80::3";
    let dir = ConfigDir::new("sections", &[("hosts", hosts)]);
    let setup = dir.setup("[[provider]]\ntype = 'hosts'\nfile = 'hosts'");
    let ports = [member_of(&[0xffff, 0x0002], infiniband("ib", 1))];
    let ask = |text, pkey| ask(&setup.providers, &ports, text, pkey);
    assert_eq!(ask("a", None).await, Some((vec![2, 3], Some(0x8002))));
    assert_eq!(ask("a", Some(2)).await, Some((vec![2, 3], Some(0x8002))));
    assert_eq!(ask("a", Some(0xffff)).await, Some((vec![1], None)));
    assert_eq!(ask("b", None).await, None);
    assert_eq!(ask("c", Some(0xffff)).await, None);
}

#[tokio::test]
async fn an_endpoints_name_gives_its_ports_in_one_partition() {
    let lines = "me a 1 default\nme b 1 8002\nme c 1 ffff\nme absent 1 default";
    let dir = ConfigDir::new("endpoints", &[("ibacm_addr.cfg", lines)]);
    let setup = dir.setup("");
    let ports = [("a", 1), ("b", 2), ("c", 3)]
        .map(|(device, guid)| member_of(&[0xffff, 0x8002], infiniband(device, guid)));
    let ask = |pkey| ask(&setup.providers, &ports, "me", pkey);
    assert_eq!(ask(None).await, Some((vec![1, 3], None)));
    assert_eq!(ask(Some(2)).await, Some((vec![2], Some(0x8002))));
}

/// Runs a mock external provider, which replies with `records`. It never replies for the name
/// `silent`, and reports each such question to the receiver.
fn serve_external(dir: &ConfigDir, records: Vec<PathRecord>) -> mpsc::UnboundedReceiver<()> {
    let listener = UnixListener::bind(dir.0.join("socket")).unwrap();
    let (sender, receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut unanswered = Vec::new();
        loop {
            let (mut stream, _) = listener.accept().await.unwrap();
            let message = AcmMessage::read(&mut stream).await.unwrap();
            let silent = Some(AcmAddress::Name("silent".into()));
            let request = message.request();
            if matches!(request, Ok(AcmRequest::Resolve(asked)) if asked.destination == silent) {
                unanswered.push(stream);
                sender.send(()).ok();
                continue;
            }
            let encode = |record| message.path_reply(record, None).encode();
            let replies: Vec<_> = records.iter().map(encode).collect();
            let entries = replies.iter().flat_map(|reply| &reply[HEADER_BYTES..]);
            let header = replies[0].first_chunk().unwrap();
            let reply = AcmMessage::new(header, entries.copied().collect());
            stream.write_all(&reply.encode()).await.unwrap();
        }
    });
    receiver
}

const EXTERNAL: &str = "[[provider]]\ntype = 'external'\nsocket = 'socket'";

fn record(source: u64, destination: u64, pkey: u16) -> PathRecord {
    PathRecord {
        sgid: gid(source),
        dgid: gid(destination),
        pkey,
        ..PathRecord::default()
    }
}

#[tokio::test]
async fn an_external_provider_gives_all_records_for_a_name_and_one_for_an_address() {
    let dir = ConfigDir::new("external", &[]);
    let records = [(1, 10, 0xffff), (1, 11, 0x8002), (2, 12, 0xffff)];
    let records = records.map(|(from, to, pkey)| record(from, to, pkey));
    serve_external(&dir, records.into());
    let setup = dir.setup(EXTERNAL);
    let ports = [infiniband("a", 1), infiniband("b", 2)];
    let ask = async |query| answer(&setup.providers, &ports, &query, None).await;
    let named = ask(name("n")).await.unwrap();
    assert!(named.targets().map(Target::gid).eq([gid(10), gid(12)]));
    assert_eq!(named.from, Selection::default());

    let address = Query::new(Destination::Address([192, 0, 2, 1].into()));
    let owner = ask(address).await.unwrap();
    assert!(owner.targets().map(Target::gid).eq([gid(10)]));
    assert_eq!(owner.from, Selection::from(&ports[0]));
}

#[tokio::test]
async fn a_users_slow_names_leave_the_external_provider_to_the_kernel() {
    let dir = ConfigDir::new("slow", &[]);
    let mut asked = serve_external(&dir, vec![record(1, 10, 0xffff)]);
    let (setup, waits) = (Arc::new(dir.setup(EXTERNAL)), Pool::new(WAITS));
    while let Some(wait) = waits.try_acquire(Account::new(1000)) {
        let (setup, waiter) = (setup.clone(), Waiter::new(wait));
        let query = Query {
            timeout_ms: Some(600_000),
            ..name("silent")
        };
        tokio::spawn(async move { answer(&setup.providers, &[], &query, Some(&waiter)).await });
        let arrival = timeout(Duration::from_secs(30), asked.recv()).await;
        arrival.expect("a question with a waiter waits for the reserve");
    }
    assert_eq!(gids_of("n", &setup, &[]).await, [10]);
}
