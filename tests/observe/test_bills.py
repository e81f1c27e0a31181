"""The bills of the last minute, and of the last five."""

from lbproxy.observe.bills import MINUTE_STEPS, Bills


async def test_usage_leaves_each_window_in_its_time():
    bills = Bills()
    for step in range(1, 150):
        bills.to_change(("m", "steady")).requests += 1
        bills.to_change(("m", "once")).requests += step == 1
        minute = {bill.tenant: bill.requests async for bill in bills.last_minute()}
        minutes = {bill.tenant: bill.requests async for bill in bills.last_minutes()}
        assert minute == {"steady": min(step, MINUTE_STEPS + 1), "once": step <= MINUTE_STEPS + 1}
        assert min(step, 4 * MINUTE_STEPS) <= minutes["steady"] <= 5 * MINUTE_STEPS + 1
        assert minutes["once"] == (minutes["steady"] == step)
        bills.end_step()
    assert bills.totals["m", "steady"].requests == 149
