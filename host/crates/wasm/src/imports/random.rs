//! `wasi:random`. The insecure interfaces get secure bytes too.

use bytes::{Buf, Bytes};
use davit_core::guest::imports::Call;
use wasmtime::component::{HasSelf, Linker};
use wasmtime_wasi::p2::bindings::random::{insecure, insecure_seed, random};

use crate::instance::State;

pub(super) fn add_to_linker(linker: &mut Linker<State>) -> wasmtime::Result<()> {
    random::add_to_linker::<_, HasSelf<_>>(linker, |state| state)?;
    insecure::add_to_linker::<_, HasSelf<_>>(linker, |state| state)?;
    insecure_seed::add_to_linker::<_, HasSelf<_>>(linker, |state| state)
}

impl State {
    fn random_bytes(&self, length: u64) -> wasmtime::Result<Bytes> {
        Ok(self.invocation.call(Call::Random(length))?)
    }

    fn random_u64(&self) -> wasmtime::Result<u64> {
        Ok(self.random_bytes(8)?.try_get_u64_le()?)
    }
}

impl random::Host for State {
    fn get_random_bytes(&mut self, length: u64) -> wasmtime::Result<Vec<u8>> {
        self.random_bytes(length).map(Vec::from)
    }

    fn get_random_u64(&mut self) -> wasmtime::Result<u64> {
        self.random_u64()
    }
}

impl insecure::Host for State {
    fn get_insecure_random_bytes(&mut self, length: u64) -> wasmtime::Result<Vec<u8>> {
        self.random_bytes(length).map(Vec::from)
    }

    fn get_insecure_random_u64(&mut self) -> wasmtime::Result<u64> {
        self.random_u64()
    }
}

impl insecure_seed::Host for State {
    fn insecure_seed(&mut self) -> wasmtime::Result<(u64, u64)> {
        let seed = match self.insecure_seed {
            Some(seed) => seed,
            None => (self.random_u64()?, self.random_u64()?),
        };
        Ok(*self.insecure_seed.insert(seed))
    }
}
