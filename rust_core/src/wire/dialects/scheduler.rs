//! The gRPC streams of smg-grpc-servicer, which differ in their field numbers and in having prompt logprobs.

use prost::Message;

use super::Decoder;
use crate::wire::status::Status;
use crate::wire::step::{End, Step, zip_logprobs};

macro_rules! decoder {
    ($name:ident, $($package:ident)::+ $(, $prompt_logprobs:ident)?) => {
        pub struct $name;

        impl Decoder for $name {
            fn decode(&mut self, message: &[u8]) -> Result<Step, Status> {
                use crate::protos::$($package)::+::{GenerateResponse, TopLogProbs, generate_response::Response};

                let tops = |tops: Vec<TopLogProbs>| tops.into_iter().map(|top| (top.token_ids, top.values));
                let mut step = Step::default();
                let mut response = GenerateResponse::decode(message)?.response;
                $(
                    let lists = response.as_mut().and_then(|response| match response {
                        Response::Chunk(chunk) => chunk.$prompt_logprobs.take(),
                        Response::Complete(complete) => complete.$prompt_logprobs.take(),
                    });
                    if let Some(lists) = lists {
                        let values = lists.token_logprobs.into_iter().map(|logprob| logprob.value);
                        step.prompt_logprobs = zip_logprobs(lists.token_ids, values, tops(lists.top_logprobs));
                    }
                )?
                match response.take() {
                    Some(Response::Chunk(chunk)) => {
                        (step.prompt_tokens, step.cached_tokens) = (chunk.prompt_tokens, chunk.cached_tokens);
                        step.ids = chunk.token_ids;
                        if let Some(lists) = chunk.output_logprobs {
                            let values = lists.token_logprobs.into_iter().map(Some);
                            step.logprobs = zip_logprobs(lists.token_ids, values, tops(lists.top_logprobs));
                        }
                    }
                    // Its ids and logprobs repeat the last chunk's.
                    Some(Response::Complete(complete)) => {
                        (step.prompt_tokens, step.cached_tokens) = (complete.prompt_tokens, complete.cached_tokens);
                        step.end = Some(End::from_reason(&complete.finish_reason)?);
                    }
                    None => {}
                }
                Ok(step)
            }
        }
    };
}

decoder!(Sglang, sglang::grpc::scheduler, input_logprobs);
decoder!(Vllm, vllm::grpc::engine, input_logprobs);
decoder!(Mlx, mlx::grpc::engine);
decoder!(Tokenspeed, tokenspeed::grpc::scheduler);
