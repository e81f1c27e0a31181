"""One forwarded request, from its body to its record."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from aiohttp import web

from lbproxy.dispatch.contract import Core, RequestRecord, Ticket
from lbproxy.dispatch.outcomes import Outcome, Stage
from lbproxy.errors import ProxyError
from lbproxy.proxy.attempts import Attempts
from lbproxy.proxy.backends import Backends
from lbproxy.proxy.body import Body, Buffer
from lbproxy.proxy.client_response import ClientResponse, HeaderList
from lbproxy.proxy.config import Config
from lbproxy.proxy.deadline import enforce_deadline
from lbproxy.proxy.headers import relayed_headers, without_origin
from lbproxy.proxy.keep_alives import KeepAlives
from lbproxy.proxy.routes import Kind, Route
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.proxy.upstream_response import UpstreamResponse
from lbproxy.resume.recording import StreamRecording
from lbproxy.resume.resumption import Resumption, can_resume
from lbproxy.scheduler.prompt import Prompt
from lbproxy.tenants.prompt_count import PromptCounter
from lbproxy.vllm.api import Event, StreamEditor
from lbproxy.vllm.body_parser import BodyParser
from lbproxy.vllm.decode import decode_body
from lbproxy.vllm.edit import set_fields
from lbproxy.vllm.stream_parser import State

_NO_EDITS = StreamEditor()
_MAX_MESSAGE_CHARS = 300


@dataclass(frozen=True, slots=True)
class Services:
    """What all of one process's exchanges share."""

    core: Core
    backends: Backends
    buffer: Buffer
    keep_alives: KeepAlives
    prompt_counter: PromptCounter


class Exchange:
    """Reads a client's request, gets a backend's answer to it, and relays that."""

    __slots__ = (
        "_alias", "_attempts", "_charged_body", "_client", "_config", "_editor",
        "_first_output_at", "_hidden_header", "_is_streamed", "_may_resume", "_prompt",
        "_recording", "_request", "_resumption", "_route", "_services", "_ticket",
    )  # fmt: skip

    def __init__(
        self,
        request: web.BaseRequest,
        route: Route,
        client: ClientResponse,
        ticket: Ticket,
        config: Config,
        services: Services,
    ) -> None:
        self._request, self._route, self._client = request, route, client
        self._ticket, self._config, self._services = ticket, config, services
        self._attempts = Attempts(services.backends, ticket)
        self._editor = _NO_EDITS
        self._is_streamed = self._may_resume = False
        self._prompt: Prompt | None = None
        self._alias: str | None = None
        self._hidden_header: str | None = None
        self._charged_body: bytes | bytearray = b""  # In case its prompt has to be counted.
        self._recording: StreamRecording | None = None
        self._resumption: Resumption | None = None
        self._first_output_at: float | None = None

    async def run(self, is_one_of_many: bool) -> None:
        """Raises `ProxyError` if the client is to get the proxy's own error."""
        services, settings, deadline = self._services, self._config.settings, None
        if not settings.hide_placement:
            self._client.placement = self._placement_headers
        if limit := settings.request_timeout:
            deadline = asyncio.create_task(
                enforce_deadline(limit, self._client, services.core, self._model)
            )
        try:
            with Body(services.buffer, self._config.access.tenant(self._request.headers)) as body:
                await body.read(self._request)
                request = await self._prepare(body)
                if is_one_of_many:
                    # Requests that came together are all read, then all placed: each step's code
                    # then stays in the CPU's caches, which saves a tenth of the time.
                    await asyncio.sleep(0)
                response = await self._attempts.run(request, self._relay, self._relay_comments)
                if response.parser.failure and not await self._resume(request, response):
                    await self._relay_failure(response)
        finally:
            if deadline:
                deadline.cancel()
            if self._is_streamed:
                services.keep_alives.remove(self._client)
            if self._recording:
                self._charged_body = self._recording.request if self._config.policy else b""
                self._recording.give_up()

    async def _prepare(self, body: Body) -> UpstreamRequest:
        """Check and edit the body. Its decoded fields end with this call, not with the stream."""
        request, route, config, charge = self._request, self._route, self._config, None
        fields = await decode_body(request.headers.get("content-type", ""), body.data)
        if route.has_model_in_query:
            fields = {"model": request.query.get("model")}
        # A client that takes us for a forward proxy sends a whole URL.
        target = request.raw_path if request.raw_path[0] == "/" else request.rel_url.raw_path_qs
        request_id = self._client.headers["x-request-id"]
        if config.policy:
            self._prompt = Prompt(tenant=body.tenant)
            checked = await config.policy.check(
                self._services.core, body.tenant, route, request.headers, target, body.data, fields
            )
            data, target, self._alias, charge, self._hidden_header = checked
            body.replace(data)
            request_id = config.policy.request_id(body.tenant, route, request_id)
        if fields and fields.get("stream") is True:
            self._is_streamed = True
            self._editor = route.api.editor(fields, config.settings.resume == "exact")
            if changes := self._editor.request_changes:
                body.replace(set_fields(body.data, fields, changes))
                changes.clear()  # The editor lasts as long as the stream.
        upstream = UpstreamRequest.of(request, route, target, body, fields, request_id, config)
        self._prompt = upstream.needs.prompt
        if charge:
            self._client.headers |= await self._ticket.charge(charge)
            self._charged_body = body.data
        # An extra route may answer `stream` with something other than events, such as audio.
        if self._is_streamed and not route.is_extra:
            self._services.keep_alives.add(self._client, self._editor, self._ticket)
        return upstream

    async def _relay(self, response: UpstreamResponse) -> None:
        """Send the client an answer that has begun, as far as it is sound."""
        client, parser = self._client, response.parser
        body, headers = response.request.body.drop(), relayed_headers(response.headers)
        is_charged, self._charged_body = bool(self._charged_body), b""
        if self._hidden_header:
            headers = [header for header in headers if header[0] != self._hidden_header]
        if response.status >= 300 and self._config.settings.hide_placement:
            headers = without_origin(headers, response.lease.endpoint.url)
        if response.pace:
            self._first_output_at = response.pace.since
        if isinstance(parser, BodyParser):
            if client.has_begun:  # A keep-alive has promised a stream.
                raise ProxyError(502, "backend_error", "The backend sent no stream.")
            if parser.state is State.COMPLETE:
                return client.send_whole(response.status, headers, parser.body)
            length = response.fields.get(b"content-length")
            await client.begin(response.status, headers, False, length)
        else:
            self._may_resume = self._config.settings.resume != "off" and can_resume(
                response.request
            )
            if self._may_resume or is_charged:
                self._recording = StreamRecording(self._services.buffer, body)
            if self._is_streamed and self._route.is_extra:
                self._services.keep_alives.add(client, self._editor, self._ticket)
            await client.begin(response.status, headers, True)
        del body, headers, response.headers, response.fields  # A long stream need not keep them.
        sink = client if client.is_chunked else None
        keep_for_resume = self._recording.add if self._recording and self._may_resume else None
        while events := await response.next_events(sink, keep_for_resume):
            if keep_for_resume:
                keep_for_resume(b"".join([event.raw for event in events]))
            client.is_whole = parser.state is State.COMPLETE
            await client.write(self._editor.edit(events))
            del events  # Or they would stay for as long as the stream does.
        return None

    async def _relay_comments(self, response: UpstreamResponse, comments: list[Event]) -> None:
        await self._client.begin(200, relayed_headers(response.headers), True)
        await self._client.write(_NO_EDITS.edit(comments))

    async def _resume(self, request: UpstreamRequest, cut: UpstreamResponse) -> bool:
        """Have another backend go on with a cut stream. Return whether it is now whole."""
        if not (self._may_resume and self._recording and cut.lease.outcome.stage is Stage.OUTPUT):
            return False
        backends = self._services.backends
        self._resumption = Resumption(request, cut, self._client, self._editor, backends)
        return await self._resumption.run(self._recording, self._attempts)

    async def _relay_failure(self, response: UpstreamResponse) -> None:
        """End as the backend did, if its client would see the failure. Otherwise raise."""
        client, parser = self._client, response.parser
        if self._resumption and self._resumption.has_output:  # The first ending no longer fits.
            raise ProxyError(502, "backend_lost", "The answer was cut, and cannot be continued.")
        ending = parser.visible_failure()
        if parser.has_begun and not parser.api.generates and parser.state is State.COMPLETE:
            pass  # Its error has gone by among its other events.
        elif ending is None or (client.has_begun and not response.is_stream):
            raise response.error()
        elif isinstance(parser, BodyParser):
            client.send_whole(response.status, relayed_headers(response.headers), parser.body)
        else:
            if not client.has_begun:
                await client.begin(response.status, relayed_headers(response.headers), True)
            await client.write(self._editor.edit(ending))
        if parser.failure and parser.failure.error_code:
            is_ordered = response.lease.outcome is Outcome.ABORTED_BY_ADMIN
            client.error = "aborted" if is_ordered else "backend_error"
        if parser.is_lost:
            raise ProxyError(502, "backend_lost", "The connection to the backend was lost.")

    def _model(self) -> str | None:
        return self._prompt.model if self._prompt else None

    def _placement_headers(self) -> HeaderList:
        if (response := self._attempts.latest) is None:
            return []
        headers = [
            ("x-lbproxy-backend", response.backend),
            ("x-lbproxy-reason", response.lease.reason),
        ]
        if (transfer := response.request.transfer) and transfer.was_sent:
            headers.append(("x-lbproxy-prefill-backend", transfer.source))
        return headers

    def fill_in(self, record: RequestRecord, started_at: float) -> None:
        """Say what became of the request, once it has ended in any way."""
        record.asked, record.alias = self._prompt, self._alias
        record.attempts = self._attempts.count
        if (response := self._attempts.latest) is None:
            if lease := self._attempts.lease:  # It ended during a prefill on another backend.
                record.backend, record.reason = lease.endpoint.name, lease.reason
                record.billed, record.uncached = True, lease.uncached
            return
        needs, parser, transfer = response.request.needs, response.parser, response.request.transfer
        record.backend, record.reason = response.backend, response.lease.reason
        record.backend_seconds = started_at + record.duration - response.sent_at
        has_worked = self._first_output_at is not None or not response.lease.outcome.is_failure
        record.billed, record.uncached = needs.uses_engine and has_worked, self._attempts.uncached
        if transfer and transfer.was_sent:
            record.prefill_backend = transfer.source
        if self._first_output_at is not None:
            record.ttft = self._first_output_at - started_at
        if parser.failure and (message := parser.failure_message()):
            record.backend_message = message[:_MAX_MESSAGE_CHARS]
        if self._route.kind is Kind.STORED:
            record.read_id = needs.stored_id
        if self._resumption:
            record.resumes = self._resumption.results
            record.usage, record.output_estimate = self._resumption.usage()
            return
        record.usage = usage = parser.reader.usage
        if usage is None or usage.output is None:
            record.output_estimate = response.estimate_output()
        if parser.api.stores_answers and parser.has_begun:
            record.stored_id = parser.reader.answer_id

    def count_prompt(self, record: RequestRecord) -> Awaitable[int] | None:
        """Gives the correction to the bill's input, if the answer has ended without its usage."""
        response = self._attempts.latest
        is_counted = record.usage is not None and record.usage.prompt is not None
        if is_counted or not (response and self._charged_body and record.billed):
            return None
        is_chat, endpoint = self._route.api.stores_answers, response.lease.endpoint
        credentials = self._config.access.credentials(self._request.headers)
        counter = self._services.prompt_counter
        return counter.correction(self._charged_body, is_chat, endpoint, credentials)
