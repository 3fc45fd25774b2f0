//! `davit:controller/client`.

use bytes::Bytes;
use davit_core::guest::imports::{self, AsyncCall, Operation, Request};

use super::GuestResult;
use crate::{
    bindings::wit::{
        client::{Host, PatchType, Target},
        types::{Options, ResourceType},
    },
    instance::State,
};

impl State {
    async fn call_api(
        &mut self,
        target: Target,
        operation: Operation,
        options: Options,
    ) -> GuestResult<Vec<u8>> {
        let request = Request::new(
            target.resource.into(),
            target.namespace,
            target.name,
            target.subresource,
            operation,
            options,
        )?;
        let body: Bytes = self.invocation.call_async(AsyncCall::Api(request)).await?;
        Ok(body.into())
    }
}

impl Host for State {
    async fn get(&mut self, target: Target, options: Options) -> GuestResult<Vec<u8>> {
        self.call_api(target, Operation::Get, options).await
    }

    async fn list(&mut self, target: Target, options: Options) -> GuestResult<Vec<u8>> {
        self.call_api(target, Operation::List, options).await
    }

    async fn create(
        &mut self,
        target: Target,
        body: Vec<u8>,
        options: Options,
    ) -> GuestResult<Vec<u8>> {
        self.call_api(target, Operation::Create(body.into()), options)
            .await
    }

    async fn update(
        &mut self,
        target: Target,
        body: Vec<u8>,
        options: Options,
    ) -> GuestResult<Vec<u8>> {
        self.call_api(target, Operation::Update(body.into()), options)
            .await
    }

    async fn patch(
        &mut self,
        target: Target,
        patch_type: PatchType,
        body: Vec<u8>,
        options: Options,
    ) -> GuestResult<Vec<u8>> {
        let patch_type = match patch_type {
            PatchType::Merge => imports::PatchType::Merge,
            PatchType::Json => imports::PatchType::Json,
            PatchType::Strategic => imports::PatchType::Strategic,
            PatchType::Apply => imports::PatchType::Apply,
        };
        self.call_api(target, Operation::Patch(patch_type, body.into()), options)
            .await
    }

    async fn delete(&mut self, target: Target, options: Options) -> GuestResult<Vec<u8>> {
        self.call_api(target, Operation::Delete, options).await
    }

    async fn delete_collection(
        &mut self,
        target: Target,
        options: Options,
    ) -> GuestResult<Vec<u8>> {
        self.call_api(target, Operation::DeleteCollection, options)
            .await
    }

    async fn discover(&mut self, path: String) -> GuestResult<Vec<u8>> {
        let document: Bytes = self
            .invocation
            .call_async(AsyncCall::Discover(path))
            .await?;
        Ok(document.into())
    }

    async fn serves(&mut self, resource: ResourceType) -> GuestResult<bool> {
        let call = AsyncCall::Serves(resource.into());
        Ok(self.invocation.call_async(call).await?)
    }
}
