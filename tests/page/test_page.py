"""The dashboard in Chromium. The tests are in one file so that they share a browser."""

import re
from contextlib import AsyncExitStack
from http import HTTPStatus
from urllib.parse import urlsplit

import pytest
import pytest_asyncio
from playwright.async_api import expect

from moorage.adapters.http.access import open_to_this_machine
from moorage.adapters.testing import PodBuilder, QueueBuilder
from moorage.core.insight.questions import RefusedError
from moorage.core.visibility import Visibility
from tests.page.clusters import MODEL, cluster_of, gpu_node, laboratory, pod
from tests.support import billing
from tests.support.billing import DAY, GPU, HOUR
from tests.support.browser import find_chromium, launched, new_tab
from tests.support.insight import reservation
from tests.support.programs import skipping_if_missing

pytestmark = pytest.mark.asyncio(loop_scope="module")

WORKLOADS = "#workload-list tbody a"
QUEUES = "#queue-tree tbody td.queue"
ARRIVAL = "moorage.dev/simulate-arrival"
CURSOR = "#map [role=option]"

# The part of the canvas under the map's cursor that has the colour of a queue's entry in the legend.
PAINTED = """queue => {
    const canvas = document.getElementById("map-canvas"), frame = canvas.getBoundingClientRect();
    const { left, top, width, height } = document.querySelector("#map [role=option]").getBoundingClientRect();
    const { data } = canvas.getContext("2d").getImageData(left - frame.left, top - frame.top, width, height);
    const colour = getComputedStyle(document.querySelector(`#legend [data-key="${queue}"] .swatch`)).backgroundColor;
    let pixels = 0;
    for (let at = 0; at < data.length; at += 4) pixels += `rgb(${data.slice(at, at + 3).join(", ")})` === colour;
    return pixels / (width * height);
}"""
READABLE = """() => [document.title, document.body.textContent,
    ...[...document.querySelectorAll("[title], [aria-label]")].map(each => each.title + each.ariaLabel)].join()"""
OVERFLOWING = """() => [document.documentElement, ...document.querySelectorAll("main, aside, section, .scroll, footer")]
    .filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.id || each.tagName)"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    with skipping_if_missing():
        path = find_chromium()
    async with launched(path) as browser:
        yield browser


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def lab(browser, tmp_path_factory):
    """No test changes it."""
    async with cluster_of(tmp_path_factory.mktemp("lab"), laboratory()) as cluster:
        yield cluster


@pytest_asyncio.fixture(loop_scope="module")
async def visit(browser):
    """Open a cluster's page. The test fails if that asks another origin, or logs an error but the expected ones."""
    visits = []

    async def visit(cluster, fragment="", *, expected=None, gate=open_to_this_machine, **options):
        origin = cluster if isinstance(cluster, str) else await stack.enter_async_context(cluster.served(gate))
        tab = await stack.enter_async_context(new_tab(browser, **options))
        visits.append((tab, origin, expected))
        await tab.page.goto(f"{origin}/#{fragment}")
        return tab.page

    async with AsyncExitStack() as stack:
        yield visit
    for tab, origin, expected in visits:
        assert tab.strays(origin) == []
        assert [error for error in tab.errors if not (expected and re.search(expected, error))] == []


def figure(page, name):
    return page.locator("#figures > div", has=page.get_by_text(name, exact=True)).locator("b")


def queue_row(page, name):
    return page.locator(f"#queue-tree tr[data-key='{name}']")


async def press(page, *keys):
    for key in keys:
        await page.keyboard.press(key)


async def test_the_overview_and_its_filters(visit, lab):
    page = await visit(lab)
    await expect(page.locator("#figures b")).to_have_text(["2", "2", "4", re.compile("4.%"), "4%", "0%"])
    await expect(page.locator(QUEUES)).to_have_text(["research", "language", "vision", "serving"])
    await expect(queue_row(page, "vision").locator(".used, .guarantee, .limit").and_(page.locator("td"))).to_have_text(
        ["8", "6", "8"]
    )
    await expect(page.locator("#map-groups bdi")).to_have_text(["A100", "T4", "No GPUs"])
    await expect(page.locator(WORKLOADS)).to_have_text(["giant", "tune"])
    await expect(page.locator("#workload-list td.since")).to_have_text(["20m", "20m"])

    await page.get_by_label("Resource").select_option("cpu")
    await expect(queue_row(page, "vision").locator("td.used")).to_have_text("4")
    await queue_row(page, "research").click()
    await expect(page.locator(WORKLOADS)).to_have_text(["tune"])
    await page.get_by_role("link", name="Running").click()
    await page.get_by_label("Search workloads").fill("note")
    await expect(page.locator(WORKLOADS)).to_have_text(["notebook"])
    assert urlsplit(page.url).fragment == "resource=cpu&queue=research&state=Running&search=note"

    await page.reload()
    await expect(page.locator(WORKLOADS)).to_have_text(["notebook"])
    await expect(page.get_by_label("Search workloads")).to_have_value("note")
    await page.go_back()
    await expect(page.locator(WORKLOADS)).to_have_text(["tune"])


async def test_the_map_paints_devices_and_parts_of_them(visit, lab):
    page = await visit(lab, "view=nodes&match=vision")
    await expect(page.locator("#node-count")).to_have_text("1 of 4")
    eight = await page.evaluate(PAINTED, "vision")
    await page.get_by_label("Filter nodes").fill("t4")
    await expect(page.locator(CURSOR)).to_have_attribute("aria-label", "t4-0, 0.5 of 4 GPUs, language")
    assert eight / await page.evaluate(PAINTED, "language") == pytest.approx(16, rel=0.1)

    tile = await page.locator(CURSOR).bounding_box()
    await page.mouse.move(tile["x"] + 5, tile["y"] + 5)
    await expect(page.locator("#tip")).to_contain_text("language0.5 GPU")
    await page.mouse.click(tile["x"] + 5, tile["y"] + 5)
    await expect(page.locator("#panel")).to_contain_text("Device 0 (50%)")
    await page.get_by_role("link", name="Show in the list").click()
    await expect(page.locator(WORKLOADS)).to_have_text(["notebook"])


async def test_a_workload_is_explained(visit, lab):
    page = await visit(lab, "workload=Pod/lab/tune", expected="404")
    panel = page.locator("#panel")
    await expect(panel.locator(".facts").first).to_contain_text("1 of 1 waiting")
    await expect(panel.locator(".facts").first).to_contain_text("In 36m 40s, at 01:06:40")
    await expect(panel.locator("section", has_text="Limits in the way")).to_contain_text("vision2 GPUs short")
    await expect(panel.locator(".suggestions")).to_contain_text("vision")

    await page.get_by_role("link", name="giant").click()
    await expect(panel.locator("section", has_text="Why no node takes it")).to_contain_text("3 of 4 nodes")

    await page.evaluate("location.hash = 'workload=Pod/lab/train'")
    await expect(panel.locator(".totals .labelled")).to_have_text(["Waited 5m", "Ran 23m 20s"])
    await expect(panel.locator(".entries strong")).to_contain_text(["Placed", "Waiting", "Created"])

    await page.evaluate("location.hash = 'workload=Pod/lab/trian'")
    await expect(panel.locator(".empty")).to_contain_text(re.compile("Not found.*train"))


async def test_the_slider_takes_every_view_back(visit, lab):
    page = await visit(lab, "workload=Pod/lab/train", expected="410")
    await expect(page.locator("#panel header .badge").first).to_have_text("Running")
    await page.get_by_role("slider").fill("200")
    await expect(page.locator("#connection")).to_have_text("History")
    await expect(page.locator("#moment")).to_contain_text("26m 40s ago")
    await expect(figure(page, "Waiting")).to_have_text("1")
    await expect(queue_row(page, "vision").locator("td.pending")).to_have_text("8")
    await expect(page.locator(WORKLOADS)).to_have_text(["train"])
    await expect(page.locator("#panel header .badge").first).to_have_text("Waiting")
    await expect(page.locator("#panel .totals .labelled")).to_have_text(["Waited 1m 40s"])
    await page.get_by_label("Filter nodes").fill("warmup")
    await expect(page.locator("#node-count")).to_have_text("1 of 4")
    assert "at=1970-01-01T00:03:20Z" in page.url

    await page.get_by_role("button", name="Back to live").click()
    await expect(page.locator(WORKLOADS)).to_have_text(["giant", "tune"])
    await expect(page.locator("#node-notice")).to_contain_text("No node matches")

    await page.evaluate("location.hash = 'at=1969-01-01T00:00:00Z'")
    await expect(page.locator("#trouble")).to_contain_text("The log goes back only to 1970-01-01")
    await page.get_by_role("link", name="Back to live").click()
    await expect(figure(page, "Waiting")).to_have_text("2")


async def test_all_works_by_keyboard(visit, lab):
    page = await visit(lab)
    await expect(page.locator(WORKLOADS)).to_have_count(2)
    await expect(page.locator(QUEUES)).to_have_count(4)
    await expect(page.locator(CURSOR)).to_be_attached()
    await expect(page.get_by_role("slider")).to_be_enabled()
    await page.get_by_label("Resource").focus()
    await press(page, "Tab", "ArrowDown", "ArrowLeft")
    await expect(queue_row(page, "research")).to_be_focused()
    await press(page, "ArrowLeft")
    await expect(page.locator(QUEUES)).to_have_text(["research", "serving"])
    await press(page, "ArrowRight", "ArrowRight", "ArrowDown", "Enter")
    await expect(queue_row(page, "vision")).to_have_attribute("aria-selected", "true")
    await expect(page.locator(WORKLOADS)).to_have_text(["tune"])

    await press(page, "Escape", "Tab", "Tab", "Tab", "ArrowRight")
    await expect(page.locator(CURSOR)).to_have_attribute("aria-label", re.compile("^a100-1"))
    await expect(page.locator(CURSOR)).to_have_css("outline-style", "solid")
    await press(page, "ArrowDown", "Enter")
    await expect(page.get_by_role("complementary", name="t4-0")).to_be_focused()
    await press(page, "Escape")
    await expect(page.locator("#map")).to_be_focused()

    await expect(page.locator(WORKLOADS)).to_have_count(2)
    await press(page, "4", "/", "ArrowDown", "End", "Enter")
    await expect(page.locator("#map")).to_be_hidden()
    await expect(page.get_by_role("complementary", name="tune")).to_be_focused()
    await press(page, "Escape")
    await expect(page.get_by_role("link", name="tune")).to_be_focused()

    await press(page, "[")
    await expect(page).to_have_url(re.compile("at=1970-01-01T00:29:42Z"))
    await press(page, "l", "?")
    await expect(page.locator("#connection")).to_have_text("Live")
    await expect(page.get_by_role("dialog")).to_be_visible()


async def test_the_theme_is_the_systems_until_one_is_chosen(visit, lab):
    dark, light = "rgb(12, 13, 16)", "rgb(247, 247, 248)"
    page = await visit(lab, "view=nodes&match=vision", color_scheme="dark")
    body = page.locator("body")
    await expect(body).to_have_css("background-color", dark)
    await expect(page.locator(CURSOR)).to_be_attached()
    painted = await page.evaluate(PAINTED, "vision")
    await page.get_by_label("Switch theme").click()
    await expect(body).to_have_css("background-color", light)
    assert await page.evaluate(PAINTED, "vision") == pytest.approx(painted, rel=0.1)
    await page.reload()
    await expect(body).to_have_css("background-color", light)
    await press(page, "t")
    await expect(body).to_have_css("background-color", dark)
    await page.emulate_media(color_scheme="light")
    await expect(body).to_have_css("background-color", light)


async def test_a_token_is_asked_for_and_shows_only_its_namespace(visit, lab):
    async def gate(request, namespace):
        if request.headers.get("Authorization") != "Bearer right":
            raise RefusedError(HTTPStatus.UNAUTHORIZED, "this token is not accepted")
        if namespace != "lab":
            raise RefusedError(HTTPStatus.FORBIDDEN, "name a namespace")
        return Visibility(frozenset([namespace]))

    page = await visit(lab, gate=gate, expected="40[13]")
    await expect(page.locator("#sign-in")).to_contain_text("moorage dashboard")
    await page.get_by_label("Bearer token").fill("wrong")
    await press(page, "Enter")
    await expect(page.locator("#refusal")).to_have_text("This token is not accepted")
    await page.get_by_label("Bearer token").fill("right")
    await press(page, "Enter")
    await page.get_by_label("Namespace", exact=True).fill("lab")
    await press(page, "Enter")
    await expect(page.locator(WORKLOADS)).to_have_text(["tune"])

    await page.reload()
    await expect(page.locator("#connection")).to_have_text("Live")
    await expect(page.locator("#visibility")).to_have_text("Details of namespace lab")
    await page.get_by_role("button", name="Forget token").click()
    await expect(page.get_by_label("Bearer token")).to_be_focused()
    assert await page.evaluate("sessionStorage.length + localStorage.length") == 0


async def test_a_tenant_is_answered_in_the_end_and_told_what_is_hidden(visit, lab):
    delays = [HTTPStatus.ACCEPTED, HTTPStatus.TOO_MANY_REQUESTS]

    async def gate(request, namespace):
        if delays and request.path.endswith("/workloads"):
            raise RefusedError(delays.pop(), "ask again")
        return Visibility(frozenset(["shop"]))

    page = await visit(lab, "node=t4-0", gate=gate, expected="429")
    await expect(page.locator(WORKLOADS)).to_have_text(["giant"])
    await expect(page.locator("#workload-count")).to_contain_text("1 more in namespaces that you may not see")
    await expect(page.locator("#panel")).to_contain_text("In another namespace")


async def test_it_follows_the_cluster_through_a_hidden_tab_and_an_outage(visit, tmp_path):
    async def set_hidden(hidden):
        # Headless Chromium has no tabs to switch between.
        await page.evaluate(f"Object.defineProperty(document, 'hidden', {{value: {hidden}, configurable: true}}) && 0")
        await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    async with cluster_of(tmp_path, until=10) as cluster:
        async with cluster.served() as origin:
            page = await visit(origin, expected="net::ERR_")
            await expect(page.locator("#node-notice")).to_contain_text("No nodes")
            await expect(page.locator("#workload-list")).to_contain_text("Nothing is waiting")
            cluster.run(laboratory(), until=1800)
            await expect(page.locator(WORKLOADS)).to_have_text(["giant", "tune"])
            await expect(page.locator("#node-count")).to_have_text("4")

            await page.get_by_role("link", name="tune").focus()
            cluster.run(pod("urgent", "language", gpus=9).arrives(1810), until=1820)
            await expect(page.locator(WORKLOADS)).to_have_text(["urgent", "giant", "tune"])
            await expect(queue_row(page, "language").locator("td.waiting")).to_have_text("1")
            await expect(page.get_by_role("link", name="tune")).to_be_focused()

            async with page.expect_event("requestfailed", lambda request: "watch=true" in request.url):
                await set_hidden("true")
            await expect(page.locator("#connection")).to_have_text("Paused")
            cluster.run(gpu_node("big", gpus=16).arrives(1830), until=1840)
            await set_hidden("false")
            await expect(page.locator(WORKLOADS)).to_have_text(["giant", "tune"])
            await expect(page.locator("#connection")).to_have_text("Live")

        await expect(page.locator("#connection")).to_have_text("Reconnecting")
        cluster.run(gpu_node("late").arrives(1850), until=1860)
        async with cluster.served(port=urlsplit(origin).port):
            await expect(page.locator("#node-count")).to_have_text("6")
            await expect(page.locator("#connection")).to_have_text("Live")
            await page.close()


async def test_usage_by_day(visit, tmp_path):
    def expected(by, since, until):
        hours = sorted(billing.gpu_hours(by, since, until).values(), reverse=True)
        return [f"{each:,.1f}" for each in (sum(hours), *hours)]

    records = [billing.usage_record(0, DAY, gaps=[(HOUR, 2 * HOUR)]), billing.usage_record(DAY, 2 * DAY)]
    records = [each | {"metadata": each["metadata"] | {"annotations": {ARRIVAL: str(2 * DAY)}}} for each in records]
    now = 33 * DAY + 12 * HOUR
    async with cluster_of(tmp_path, billing.site(), billing.pods(), records, until=now) as cluster:
        page = await visit(cluster, timezone_id="Pacific/Auckland")
        await expect(page.locator("#usage")).to_be_hidden()
        await press(page, "5")
        table, bars = page.locator("#usage table"), page.locator("#usage .days > div")
        whole = table.get_by_role("row", name="Whole period").get_by_role("cell")
        await expect(whole).to_have_text(expected("queue", 4 * DAY, now))
        await expect(bars).to_have_count(30)
        await expect(page.get_by_role("note")).to_have_count(0)

        await page.get_by_label("Period", exact=True).select_option("Last month")
        await expect(whole).to_have_text(expected("queue", 0, 31 * DAY))
        await expect(table.get_by_role("columnheader")).to_have_text(["Day", "Total", "physics", "bio", "shop"])
        await expect(page.get_by_role("note")).to_contain_text(re.compile("for 1h,.*Jan 1, 01:00 to Jan 1, 02:00"))
        await expect(table.get_by_role("rowheader").last).to_have_text("Jan 1, incomplete")
        await expect(table.get_by_role("row").last.get_by_role("cell")).to_have_text(["140.0", "2.0", "94.0", "44.0"])
        physics, bio, shop = [await each.bounding_box() for each in await bars.first.locator("i").all()]
        assert shop["y"] < bio["y"] < physics["y"]
        assert bio["height"] / shop["height"] == pytest.approx(94 / 44, rel=0.02)

        await page.get_by_label("Stack by").select_option("By user")
        await expect(whole).to_have_text(expected("user", 0, 31 * DAY))
        await page.get_by_label("Hours of").select_option("CPU-hours")
        cores = 2 * sum(each.seconds(0, 31 * DAY) for each in billing.WORK) / HOUR
        await page.reload()
        await expect(page.locator("#usage-total")).to_have_text(f"{cores:,g} CPU-hours")
        await expect(table.get_by_role("columnheader")).to_have_text(["Day", "Total", "ann", "cy", "bob"])

        await page.evaluate("location.hash = 'view=usage&period=month&at=1970-01-02T06:00:00Z'")
        await expect(whole).to_have_text(expected("queue", 0, 30 * HOUR))
        await page.evaluate("location.hash = 'view=usage&period=last-month&at=1970-01-02T06:00:00Z'")
        await expect(page.locator("#usage-report")).to_contain_text(re.compile("too low for 31d.*No usage"))
        await page.close()


async def test_reservations_budgets_and_who_may_submit(visit, tmp_path):
    budget = {"period": "Week", "hours": {GPU: 8}}
    objects = [
        gpu_node("a100-0"),
        gpu_node("t4-0", "T4"),
        QueueBuilder("research").spec(budget=budget),
        QueueBuilder("vision").spec(parent="research", namespaces=["lab"]).limit({"nvidia.com/gpus": 4}),
        pod("train", "vision", gpus=4).time_limit("2h"),
        reservation("deadline", 0, HOUR, {MODEL: "T4"}, ["vision"]),
        reservation("firmware", DAY, 2 * DAY, {MODEL: "T4"}),
    ]
    async with cluster_of(tmp_path, objects) as cluster:
        page = await visit(cluster)
        await expect(page.locator("#queue-tree .badge")).to_have_text(["Spent", "Warning"])
        await queue_row(page, "vision").press("Enter")
        await expect(page.locator("#queue-details dd")).to_contain_text(
            ["vision", "lab", "8 of 8 GPU-hours a week used or promised, in all of research · renews Jan 5", "No node"]
        )
        await expect(page.locator("#legend")).to_contain_text("Reserved")
        await page.get_by_label("Filter nodes").fill("maintenance")
        await expect(page.locator("#node-count")).to_have_text("1 of 2")
        await expect(page.locator(CURSOR)).to_have_attribute("aria-label", "t4-0, 0 of 8 GPUs, reserved")
        await page.locator("#map").press("Enter")
        await expect(page.locator("#panel [data-key=Reservations] li")).to_have_text(
            [
                "deadlineNowFor vision · Jan 1, 00:00:00 to Jan 1, 01:00:00",
                "firmwareIn 23h 30mMaintenance · Jan 2, 00:00:00 to Jan 3, 00:00:00",
            ]
        )
        await page.close()


async def test_hostile_text_stays_text_and_in_its_place(visit, tmp_path):
    markup = "<img src=x onerror=alert(1)><b class=injected>"
    hostile = f"{markup}\u202e&at=#{'W' * 300}"
    shown = hostile.replace("\u202e", r"\u202e")
    objects = [
        gpu_node(hostile, hostile),
        gpu_node("tainted").taint(hostile),
        QueueBuilder(hostile).guarantee(gpus=4),
        QueueBuilder("__proto__").guarantee(gpus=4),
        PodBuilder(f"runs{hostile}").queue(hostile).requests(gpus=8).annotation("moorage.dev/user", hostile),
        reservation(hostile, DAY, 2 * DAY, queues=[hostile]),
        PodBuilder(hostile).queue(hostile).requests(gpus=8).arrives(1),
        PodBuilder("lost").queue(f"no{hostile}"),
    ]

    async def check():
        assert await page.locator(".injected, img[src=x]").count() == 0
        assert "\u202e" not in await page.evaluate(READABLE)
        for width in (380, 1440):
            await page.set_viewport_size({"width": width, "height": 900})
            await page.wait_for_function(f"() => ({OVERFLOWING})().length === 0")

    async with cluster_of(tmp_path, objects) as cluster:
        page = await visit(cluster)
        await expect(page.locator(QUEUES)).to_contain_text([shown, "__proto__"])
        await expect(page.locator("#map-groups")).to_contain_text(shown)
        await expect(page.locator("#workload-list td.reason", has_text=markup).first).to_be_visible()
        await page.get_by_role("link", name=shown).and_(page.locator(WORKLOADS)).click()
        await expect(page.locator("#panel h2")).to_have_text(shown)
        await expect(page.locator("#panel .facts").first).to_contain_text(shown)
        await expect(page.locator("#panel .entries")).to_be_visible()
        await check()

        await page.locator("#map").press("Home")
        await press(page, "Enter")
        await expect(page.locator("#panel .boxes")).to_contain_text([f"For {shown}", f"default/runs{shown}"])
        await page.locator(QUEUES).first.click()
        await expect(page.locator("#queue-details")).to_contain_text(shown)
        await check()

        await page.evaluate("location.hash = 'view=usage&by=user'")
        await expect(page.locator("#usage thead")).to_contain_text(shown[:200])
        await check()
        await page.close()


async def test_5000_nodes_and_thousands_of_waiting_workloads(visit, tmp_path):
    nodes = [gpu_node(f"node-{index}") for index in range(5000)]
    last = pod("last", "busy", gpus=8).on("node-4999")
    waiting = PodBuilder("job").queue("closed").requests(gpus=1).replicas(2000)
    queues = [QueueBuilder("busy"), QueueBuilder("closed").limit(gpus=0)]
    async with cluster_of(tmp_path, nodes, queues, last, waiting) as cluster:
        page = await visit(cluster)
        await expect(page.locator("#map-groups")).to_have_text("A1005,000 nodes · 8 of 40,000 GPUs")
        await expect(page.locator("#workload-count")).to_contain_text("100 of 2,000 workloads")
        assert await page.locator("*").count() < 5000

        await page.locator("#map").press("End")
        await expect(page.locator(CURSOR)).to_have_attribute("aria-label", "node-4999, 8 of 8 GPUs, busy")
        await expect(page.locator(CURSOR)).to_be_in_viewport()
        await page.wait_for_function(f"() => ({PAINTED})('busy') > 0.9")

        await page.get_by_role("button", name="Show more").click()
        await expect(page.locator(WORKLOADS)).to_have_count(200)
        await page.get_by_label("Search workloads").fill("job-1999")
        await expect(page.locator(WORKLOADS)).to_have_text(["job-1999"])
        await page.close()
