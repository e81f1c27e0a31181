import re

from tests.support.pair import Pair, handle_of


async def test_check_proves_a_transfer_or_says_what_is_missing(lab, lbproxy):
    pair = Pair()
    prefiller = await lab.backend(behave=pair.prefill)
    sound, cut_off, recomputing, plain = await lab.backends(4, behave=pair.decode)
    cut_off.behave, recomputing.behave = pair.fail_transfer, pair.generate
    sound.pages["/metrics"] = pair.metrics
    cut_off.metrics = "vllm:nixl_bytes_transferred_sum 0\n"
    recomputing.pages["/metrics"] = lambda request: request.reply(
        body=b"vllm:nixl_bytes_transferred_sum 0\nvllm:nixl_num_failed_transfers_total %d\n"
        % len(recomputing.requests)
    )
    no_connector = await lab.backend()
    source = f"{prefiller.url}?role=prefill"
    run = await lbproxy("check", "--backends", source, sound.url)
    assert run.code == 0
    assert f"Split from {prefiller.url} to {sound.url}: 4,096 bytes were transferred." in run.stdout

    others = (cut_off.url, recomputing.url, plain.url, sound.url)
    run = await lbproxy("check", "--backends", source, *others)
    assert run.code == 1
    for finding in (
        f"{cut_off.url}: the decoder answers 500.*SIDE_CHANNEL_HOST",
        f"{recomputing.url}: the decoder answers, but has computed the prompt itself",
        f"{plain.url}: the decoder's metrics lack vllm:nixl",
    ):
        assert re.search(finding, run.stdout), finding

    run = await lbproxy("check", "--backends", f"{no_connector.url}?role=prefill", sound.url)
    assert (run.code, "returns no handle" in run.stdout) == (1, True)


async def test_check_fails_if_no_prefill_backend_is_there_to_try(lab, lbproxy):
    prefiller, decoder = await lab.backend(started=False), await lab.backend()
    run = await lbproxy("check", "--backends", f"{prefiller.url}?role=prefill", decoder.url)
    assert (run.code, "no prefill backend is usable" in run.stdout) == (1, True)


async def test_check_blames_only_the_pair_whose_transfer_failed(lab, lbproxy):
    pair, failed = Pair(), []
    sound, cut_off = await lab.backends(2, behave=pair.prefill)

    def decode(request):
        if "tools" in request.json:  # The probe for a tool parser.
            return request.reply(400)
        if handle_of(request) in [leg.handle for leg in sound.requests if "tools" not in leg.json]:
            return pair.decode(request)
        failed.append(request)
        return pair.generate(request)

    decoder = await lab.backend(behave=decode)
    page = b"vllm:nixl_bytes_transferred_sum %d\nvllm:nixl_num_failed_transfers_total %d\n"
    decoder.pages["/metrics"] = lambda r: r.reply(body=page % (len(pair.pulled), len(failed)))
    sources = (f"{backend.url}?role=prefill" for backend in (sound, cut_off))
    run = await lbproxy("check", "--backends", *sources, decoder.url)
    assert f"{sound.url} to {decoder.url}: 1 bytes were transferred" in run.stdout
    assert f"{cut_off.url} to {decoder.url}: the decoder answers, but" in run.stdout


async def test_a_connector_without_roles_gets_a_warning_unless_keys_guard_it(lab, lbproxy):
    backend = await lab.backend()
    backend.metrics = "vllm:nixl_bytes_transferred_sum 0\n"
    for keys, is_warned in (((), True), (("--api-keys", "a:one"), False)):
        run = await lbproxy("check", "--backends", backend.url, *keys)
        assert ("kv_transfer_params" in run.stdout) is is_warned
