//! A DNS server on loopback whose TXT records a test can change.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use davit_core::task::{self, Task};
use hickory_resolver::proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, rdata::TXT},
};
use parking_lot::Mutex;
use tokio::net::UdpSocket;

/// Long, so that a resolver that cached its answers would miss every change.
const TTL_SECONDS: u32 = 3600;

type Zone = Mutex<HashMap<String, Vec<String>>>;

pub struct DnsServer {
    pub address: SocketAddr,
    zone: Arc<Zone>,
    _task: Task,
}

impl DnsServer {
    pub async fn start() -> anyhow::Result<Self> {
        let socket = UdpSocket::bind("127.0.0.1:0").await?;
        let (address, zone) = (socket.local_addr()?, Arc::<Zone>::default());
        Ok(Self {
            address,
            zone: zone.clone(),
            _task: task::spawn(serve(socket, zone)),
        })
    }

    /// Gives `name` one TXT record for each value. With no values, the name does not exist.
    pub fn set_txt(&self, name: &str, values: &[&str]) {
        self.zone.lock().insert(
            format!("{name}."),
            values.iter().map(|&value| value.into()).collect(),
        );
    }
}

async fn serve(socket: UdpSocket, zone: Arc<Zone>) {
    let mut packet = [0; 4096];
    while let Ok((length, peer)) = socket.recv_from(&mut packet).await {
        let request = Message::from_vec(&packet[..length]).expect("a DNS query");
        let response = answer(request, &zone)
            .to_vec()
            .expect("an answer that fits");
        socket
            .send_to(&response, peer)
            .await
            .expect("a send on loopback");
    }
}

fn answer(request: Message, zone: &Zone) -> Message {
    let mut response = Message::response(request.metadata.id, request.metadata.op_code);
    response.metadata.authoritative = true;
    for query in request.queries {
        for value in zone
            .lock()
            .get(&query.name.to_ascii().to_lowercase())
            .into_iter()
            .flatten()
        {
            // A record is a list of strings of at most 255 bytes.
            let text =
                RData::TXT(TXT::try_new(value.as_bytes().chunks(255)).expect("short strings"));
            response.add_answer(Record::from_rdata(query.name.clone(), TTL_SECONDS, text));
        }
        response.add_query(query);
    }
    if response.answers.is_empty() {
        response.metadata.response_code = ResponseCode::NXDomain;
    }
    response
}
