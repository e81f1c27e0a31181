"""Whatever happens, in whatever order, the counts stay exact and every choice is allowed."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lbproxy.scheduler.backend import Standing
from lbproxy.scheduler.placement.strategies import STRATEGIES
from tests.scheduler.harness import Harness, ask

BACKENDS = 4
A_BACKEND = st.integers(0, BACKENDS - 1)
ANY = st.integers(0, 1000)
BOUNDED = ("adaptive", "prefix-hash")


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        strategy=st.sampled_from(list(STRATEGIES)),
        values=st.fixed_dictionaries(
            {"load_slack": st.sampled_from([0, 1])},
            optional={
                "max_backend_inflight": st.integers(1, 3),
                "prefill_budget": st.just(1000),
                "prefill_delay_factor": st.just(0.5),
                "max_queue": st.integers(0, 4),
                "no_backend_wait": st.just(3),
            },
        ),
    )
    def start(self, strategy, values):
        self.harness = Harness([1, 1, 2, 0.5], strategy=strategy, queue_timeout=5, **values)
        self.scheduler, self.backends = self.harness.scheduler, self.harness.backends
        self.strategy, self.sent, self.tried = strategy, [], {}
        placer = self.scheduler.placer
        grant = placer.grant

        def checked_grant(prompt, candidates, choice, **options):
            self.check_choice(prompt, candidates, choice.backend)
            return grant(prompt, candidates, choice, **options)

        placer.grant = checked_grant

    def check_choice(self, prompt, candidates, chosen):
        policy, members = self.scheduler.policy, list(self.scheduler.backend_set)
        if any(prompt.model in (backend.models or ()) for backend in members):
            members = [backend for backend in members if prompt.model in (backend.models or ())]
        else:
            members = [backend for backend in members if backend.models is None]
        members = [backend for backend in members if backend not in self.tried[id(prompt)]]
        fit = [backend for backend in members if backend.standing in (Standing.FIT, Standing.TRIAL)]
        allowed = fit or [backend for backend in members if backend.standing is Standing.RESERVE]
        assert chosen in allowed
        assert chosen.inflight < (policy.max_backend_inflight or 10**9)
        if self.strategy in BOUNDED:
            mean = (sum(b.load for b in allowed) + 1) / sum(b.weight for b in allowed)
            within = [b for b in allowed if b.load <= 1.25 * mean * b.weight + policy.load_slack]
            # Only a cap or a prefill control can leave nobody within the bound.
            assert chosen in within or (
                policy.limits_backends and not {*within} & {*candidates.backends}
            )

    @rule(
        name=st.integers(0, 3),
        copies=st.integers(1, 6),
        tokens=st.sampled_from([50, 600, 2000]),
        tried=st.sets(A_BACKEND, max_size=1),
        attributes=st.fixed_dictionaries(
            {
                "model": st.sampled_from("ab"),
                "stream": st.booleans(),
                "priority": st.integers(0, 1),
                "tenant": st.sampled_from("xy"),
            }
        ),
    )
    def send(self, name, copies, tokens, tried, attributes):
        for _ in range(copies):
            prompt = ask(name, tokens, **attributes)
            excluded = self.tried[id(prompt)] = {self.backends[number] for number in tried}
            request = self.harness.send(prompt, excluded)
            self.sent.append(request)
            if request.waiting:  # One that waits out an outage may go back where it has been.
                self.tried[id(prompt)] = request.waiter.lane.line.reach.tried

    @precondition(lambda self: self.sent)
    @rule(pick=ANY)
    def first_token(self, pick):
        if reservation := self.sent[pick % len(self.sent)].reservation:
            reservation.first_token()

    @precondition(lambda self: self.sent)
    @rule(pick=ANY)
    def end(self, pick):
        request = self.sent[pick % len(self.sent)]
        if request.reservation:
            request.reservation.release()
        elif request.waiting:
            self.scheduler.cancel(request.waiter)
            request.refusal = "left"

    @rule(number=A_BACKEND, standing=st.sampled_from(Standing))
    def set_standing(self, number, standing):
        self.harness.change(self.backends[number], standing=standing)

    @rule(number=A_BACKEND, models=st.none() | st.sets(st.sampled_from("ab")))
    def set_models(self, number, models):
        self.harness.change(self.backends[number], models=models)

    @rule(number=A_BACKEND)
    def leave_or_rejoin(self, number):
        backend = self.backends[number]
        present = backend in list(self.scheduler.backend_set)
        (self.scheduler.remove if present else self.scheduler.add)([backend])

    @rule(number=A_BACKEND)
    def restart(self, number):
        self.scheduler.index.forget(self.backends[number])

    @rule(seconds=st.sampled_from([0.05, 1, 4]))
    def wait(self, seconds):
        self.harness.wait(seconds)

    @invariant()
    def counts_equal_the_open_reservations(self):
        reservations = [
            r.reservation for r in self.sent if r.reservation and not r.reservation.released
        ]
        for backend in self.backends:
            own = [reservation for reservation in reservations if reservation.backend is backend]
            assert backend.load == backend.inflight == len(own)
            assert (
                backend.backlog
                == backend.pending
                == sum(reservation.pending_tokens for reservation in own)
            )
            assert backend.prefill.decoding == sum(
                not reservation.pending_tokens for reservation in own
            )
            for group in backend.groups:
                assert group.load == sum(member.load for member in group.members)

    @invariant()
    def the_queue_has_exactly_the_unanswered(self):
        queue, waiting = self.scheduler.queue, sum(request.waiting for request in self.sent)
        assert queue.count == sum(depth for *_, depth in queue.depths()) == waiting
        assert waiting <= self.scheduler.policy.max_queue

    def teardown(self):
        if hasattr(self, "harness"):
            self.harness.wait(10)
            assert not any(request.waiting for request in self.sent)


TestSchedulerMachine = SchedulerMachine.TestCase
TestSchedulerMachine.settings = settings(
    max_examples=100, stateful_step_count=40, deadline=None, database=None
)
