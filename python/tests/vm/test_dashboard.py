import os
import shutil
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from forkd import Controller, Sandbox
from support import PATIENCE_SECS, eventually, run

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser(assets):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("NOT TESTED: no chromium on PATH")
    expect.set_options(timeout=PATIENCE_SECS * 1000)
    # It starts before the fixture that removes proxies from the environment.
    arguments = [*QUIET, "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@contextmanager
def open_page(browser, base_url):
    """A browser's page that may neither fail, nor break its policy, nor call another host."""
    faults = []

    def answer(dialog):
        page.questions.append(dialog.message)
        if dialog.type == "alert":
            faults.append(dialog.message)
        dialog.accept(page.answer)

    with browser.new_page(permissions=["clipboard-read", "clipboard-write"]) as page:
        page.questions, page.answer = [], ""
        page.set_default_timeout(PATIENCE_SECS * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda r: r.url.startswith(base_url) or faults.append(r.url))
        page.on("dialog", answer)
        yield page
    assert faults == []


@pytest.fixture
def page(daemon, browser):
    with open_page(browser, daemon.base_url) as page:
        yield page


def link():
    return run("forkd", "ui", "--no-browser").stdout.strip()


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()


def show(page, sandbox, tab="History"):
    if not page.url.startswith("http"):
        page.goto(link())
    page.locator(f'nav a[href="#{sandbox.id}"]').click()
    expect(page.locator("dl")).to_contain_text(f"Id{sandbox.id}")
    press(page, tab, "tab")
    if tab == "Terminal":
        expect(page.locator(".terminal")).to_contain_text("root@")


def await_redraws(page):
    for _ in range(2):
        with page.expect_response("**/v1/sandboxes"):
            pass
    page.evaluate("new Promise(requestAnimationFrame)")


def test_a_link_signs_in_once(page, daemon):
    once = link()
    assert daemon.token not in once
    policy = page.goto(once).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';")
    expect(page.locator("nav")).to_contain_text("python")
    assert "ticket" not in page.url
    again = httpx.post(page.url + "session", headers={"Forkd-Ticket": once.split("=")[1]})
    assert (again.status_code, daemon.token in again.text) == (401, False)

    page.evaluate("sessionStorage.clear()")
    page.reload()
    for token, region, text in [("bad", "#notices", "wrong"), (daemon.token, "nav", "python")]:
        page.get_by_label("Token").fill(token)
        press(page, "Sign in")
        expect(page.locator(region)).to_contain_text(text)
    expect(page.locator("nav")).to_be_visible()


def test_every_tab_shows_guest_text_as_text(page):
    page.goto(link())
    with Sandbox(labels={"name": MARKUP}, checkpoints=True) as sb:
        sb.files.write("/srv/a", "same\nold\n")
        tag = sb.branch()
        sb.commands.run(f"printf 'same\\n{MARKUP}\\n' >/srv/a")
        page.locator("nav").get_by_text(MARKUP).click()
        expect(page.locator(".step")).to_contain_text(MARKUP)
        expect(page.locator("#totals .private b")).not_to_have_text("0.0 MiB")

        press(page, "Diff", "tab")
        expect(page.locator("summary", has_text="/srv/a")).to_contain_text("added")
        page.get_by_label("Against").select_option(tag)
        page.get_by_label("Directory").fill("/srv")
        press(page, "Compare")
        expect(page.locator(".sides code")).to_have_text(["same", "same", "old", MARKUP])

        waiting = sb.commands.start("cat /srv/a; read line; echo $line >&2", stdin=True)
        press(page, "Output", "tab")
        expect(page.locator(".log")).to_contain_text(MARKUP)
        waiting.send("later\n")
        expect(page.locator(".log .stderr")).to_have_text("later\n")

        press(page, "Terminal", "tab")
        expect(page.locator(".terminal")).to_contain_text(f"root@{sb.id}")
        page.keyboard.type(
            "cat /srv/a; printf 'abX\\b\\033[31m%s\\033[0m\\033]0;t\\a\\n' $((6*7))\n"
        )
        expect(page.locator(".terminal")).to_contain_text(f"{MARKUP}ab42")
        expect(page.locator(".terminal").get_by_text("42", exact=True)).to_have_css(
            "color", "rgb(255, 123, 114)"
        )
        assert (page.locator("main img").count(), page.title()) == (0, "forkd")

        press(page, "History", "tab")
        page.locator(".step", has_text="printf").get_by_role("button", name="Undo").click()
        expect(page.locator(".undone")).to_have_count(3)
        assert sb.files.read("/srv/a") == "same\nold\n"


def test_fork_roll_back_and_kill(page, daemon):
    with Sandbox() as sb:
        sb.eval("kept = 1")
        show(page, sb)
        press(page, "Fork")
        expect(page.locator("dl")).to_contain_text(f"Fork of{sb.id}")
        child = Sandbox.connect(page.locator("nav li li li .name").inner_text())
        assert child.eval("kept") == "1"
        expect(page.locator("h2")).to_have_text(child.id)
        press(page, "Roll back")
        eventually(lambda: page.title() and child.info().epoch == 1)
        assert child.eval("'kept' in dir()") == "False"
        press(page, "Kill")
        expect(page.locator("nav .dot")).to_have_count(1)
        assert [each["id"] for each in daemon.list_sandboxes()] == [sb.id]


def test_a_fork_before_a_step_inherits_the_settings(page, daemon):
    with Sandbox(checkpoints=True, network={"allow": []}, ttl_secs=3600) as sb:
        sb.eval("x = 1")
        show(page, sb)
        press(page, "Fork before")
        expect(page.locator("nav .dot")).to_have_count(2)
        [child] = (each for each in Sandbox.list() if each.id != sb.id)
        info, has_x = child.info(), child.eval("'x' in dir()")
        child.kill()
        assert (info.network["allow"], bool(info.expires_at_unix), has_x) == ([], True, "False")


def test_labels_are_shown_and_filtered_by_among_1000(page):
    """The browser is given 999 copies of the one real sandbox."""

    def multiply(route):
        [real] = route.fetch().json()
        copies = [
            real | {"id": f"sb-{number:016x}", "labels": {"customer": f"acme-{number}"}}
            for number in range(999)
        ]
        route.fulfill(json=[*copies, real])

    with Sandbox(labels={"customer": "acme"}) as sb:
        page.route("**/v1/sandboxes", multiply)
        show(page, sb)
        expect(page.locator("nav .dot")).to_have_count(1000)
        press(page, "customer=acme")
        expect(page.locator("nav li li")).to_have_count(1)
        expect(page.locator("nav li li")).to_contain_text(f"{sb.id}customer=acme")
        page.get_by_label("Filter").fill("ACME-99 running")
        expect(page.locator("nav .dot")).to_have_count(10)
        page.unroute_all(behavior="wait")


def test_the_host_shows_capacity_and_disk_and_snapshots_are_named_and_deleted(page, daemon):
    with Sandbox() as sb, Sandbox() as doomed:
        os.kill(doomed.info().pid, 9)
        sb.commands.run("head -c 20M /dev/urandom >/big")
        show(page, sb)
        expect(page.locator("#totals")).to_contain_text("1 running0 paused1 failed")
        page.answer = "with-big"
        press(page, "Branch")
        page.locator("nav").get_by_text("with-big").click()
        page.answer = "second-name"
        press(page, "Save as…")
        expect(page.locator("h2")).to_have_text("second-name")

        page.get_by_text("This host").click()
        expect(page.locator(".card").first).to_contain_text("more fit")
        widths = "bar => [...bar.children].reduce((sum, i) => sum + parseFloat(i.style.width), 0)"
        assert 0 < page.locator("#totals .meter").evaluate(widths) < 99
        row = page.locator("tr", has_text="second-name")
        assert sum(float(each.split()[0]) for each in row.locator(".amount").all_inner_texts()) > 20
        row.get_by_role("button", name="Delete").click()
        expect(row).to_have_count(0)
        assert "second-name" in page.questions[-1]
        assert {each["tag"] for each in daemon.list_snapshots()} == {"python", "with-big"}


def test_forks_of_one_name_are_told_apart(page):
    with Sandbox(labels={"name": "trainer"}) as sb, sb.fork(3) as children:
        show(page, children[0], "Diff")
        names = [f"trainer ({each.id[:9]})" for each in [sb, *children]]
        assert len(set(page.locator("nav .lines").all_inner_texts())) == 4
        offered = page.get_by_label("Against").locator("option").all_inner_texts()
        assert {f"against {name}" for name in [names[0], *names[2:]]} < set(offered)
        press(page, "Roll back")
        eventually(lambda: page.title() and children[0].info().epoch == 1)
        press(page, "Kill")
        expect(page.locator("nav .dot")).to_have_count(3)
        assert page.questions == [
            f"Replace the memory and disk of {names[1]} with the snapshot python?",
            f"Kill {names[1]}, and erase its disk?",
        ]


CURSES = """
import curses
def draw(screen):
    curses.init_pair(1, curses.COLOR_BLACK, curses.COLOR_GREEN)
    screen.box()
    screen.addstr(1, 1, "on green", curses.color_pair(1))
    assert screen.getkey() == "KEY_F(5)" and screen.getkey() == "KEY_UP"
curses.wrapper(draw)
print("keys", "arrived")
"""


def test_it_is_a_real_terminal(page):
    with Sandbox() as sb:
        sb.files.write("/box.py", CURSES)
        sb.files.write("/wide", "漢字かな\033[1m|\033[m\n12345678\033[1m|\033[m\n")
        show(page, sb, "Terminal")
        terminal = page.locator(".terminal")
        page.keyboard.type("LC_ALL=C python3 /box.py\n")
        expect(terminal).to_contain_text("┌───")
        expect(terminal.get_by_text("on green")).to_have_css("background-color", "rgb(63, 185, 80)")
        page.keyboard.press("F5")
        page.keyboard.press("ArrowUp")
        expect(terminal).to_contain_text("keys arrived")

        page.evaluate("navigator.clipboard.writeText('cat /wide')")
        page.keyboard.press("Control+v")
        page.keyboard.press("Enter")
        bars = terminal.get_by_text("|", exact=True)
        expect(bars).to_have_count(2)
        assert abs(bars.first.bounding_box()["x"] - bars.last.bounding_box()["x"]) < 1

        page.keyboard.type("seq -f '<%070g>' 60; stty size\n")
        lines = "".join(f"<{number:070}>" for number in range(1, 61))
        expect(terminal).to_contain_text(lines)
        rows = terminal.locator(".present .line")
        before = rows.count()
        page.set_viewport_size({"width": 900, "height": 560})
        expect(rows).not_to_have_count(before)
        expect(terminal).to_contain_text(lines)
        page.keyboard.type("echo rows=$(stty size | cut -d' ' -f1).\n")
        expect(terminal).to_contain_text(f"rows={rows.count()}.")


def test_a_job_in_the_terminal_runs_on_and_goes_into_a_fork(page):
    def count(sandbox):
        names = sandbox.commands.run("cat /proc/[0-9]*/comm; true").stdout.split()
        return names.count("sleep"), sum(each.pty for each in sandbox.commands.list())

    with Sandbox() as sb:
        show(page, sb, "Terminal")
        page.keyboard.type("mark=kept; sleep 777\n")
        eventually(lambda: page.title() and count(sb) == (1, 1))
        press(page, "Fork")
        expect(page.locator("dl")).to_contain_text("Fork of")
        with Sandbox.connect(page.locator("h2").inner_text()) as child:
            for each in (child, sb):
                show(page, each, "Terminal")
                expect(page.locator(".terminal")).to_contain_text("sleep 777")
                assert count(each) == (1, 1)
                page.locator(".terminal").click()
                page.keyboard.press("Control+c")
                eventually(lambda each=each: page.title() and count(each) == (0, 1))
                page.keyboard.type("echo $mark-$(hostname)\n")
                expect(page.locator(".terminal")).to_contain_text(f"kept-{each.id}")
            child.kill()


@pytest.fixture
def own_daemon(monkeypatch):
    def start(settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        url = run("forkd", "start").stdout.strip()
        monkeypatch.setenv("FORKD_LISTEN", url.removeprefix("http://"))
        return url

    return start


def test_output_and_terminal_carry_on_through_a_restart(
    browser, own_daemon, prepared_data_directory
):
    def restart():
        run("forkd", "stop")
        expect(page.locator(".panel")).to_contain_text("Reconnecting")
        run("forkd", "start")
        expect(page.locator(".panel")).not_to_contain_text("Reconnecting")

    with open_page(browser, own_daemon(prepared_data_directory)) as page, Sandbox() as sb:
        process = sb.commands.start("echo before; cat", stdin=True)
        show(page, sb, "Output")
        expect(page.locator(".log")).to_have_text("before")
        restart()
        process.send("after\n")
        expect(page.locator(".log")).to_have_text("before after")
        press(page, "Stop")
        expect(page.locator(".log")).to_contain_text("Exited")

        show(page, sb, "Terminal")
        page.keyboard.type("mark=kept; echo $mark-1\n")
        expect(page.locator(".terminal")).to_contain_text("kept-1")
        restart()
        page.keyboard.type("echo $mark-2\n")
        expect(page.locator(".terminal")).to_contain_text("kept-2")
        assert page.locator(".terminal").inner_text().count("kept-1") == 1


def test_the_diff_is_the_current_one(page):
    with Sandbox(checkpoints=True) as sb:
        sb.commands.run("echo >/srv/first")
        tag = sb.branch()
        sb.commands.run("echo >/srv/second")
        show(page, sb, "Diff")
        files = page.locator("summary", has_text="/srv/")
        expect(files).to_have_text(["added/srv/first", "added/srv/second"])
        page.get_by_label("Against").select_option(tag)
        expect(files).to_have_text(["added/srv/second"])
        page.get_by_label("Against").select_option("")
        sb.undo()
        expect(files).to_have_text(["added/srv/first"])


def test_processes_are_live_and_run_runs_once(page):
    with Sandbox() as sb:
        show(page, sb, "Output")
        process = sb.commands.start("sleep 777")
        chip = page.locator(".chip", has_text="sleep 777")
        expect(chip.locator(".running")).to_have_count(1)
        process.kill()
        expect(chip.locator(".running")).to_have_count(0)

        page.get_by_label("Command").fill("echo once | tee -a /runs")
        page.get_by_role("button", name="Run").dblclick()
        expect(page.locator(".log")).to_contain_text("once Exited")
        await_redraws(page)
        assert sb.files.read("/runs") == "once\n"

        press(page, "Pause")
        expect(page.locator(".panel")).to_contain_text("is paused")
        await_redraws(page)
        assert sb.info().state == "paused"


def test_a_redraw_keeps_the_selection_the_scrolling_and_a_choice(page):
    with Sandbox() as sb:
        sb.branch("first")
        for number in range(30):
            sb.eval(f"x = {number}")
        show(page, sb)
        expect(page.locator(".step")).to_have_count(30)
        page.get_by_label("Snapshot to roll back to").select_option("first")
        page.locator(".panel .scroll").evaluate("list => list.scrollTo(0, 200)")
        page.locator("dd").first.select_text()
        sb.branch("another")
        expect(page.locator("nav")).to_contain_text("another")
        await_redraws(page)
        assert page.evaluate("String(getSelection())") == sb.id
        assert page.locator(".panel .scroll").evaluate("list => list.scrollTop") == 200
        expect(page.get_by_label("Snapshot to roll back to")).to_have_value("first")


def test_a_first_sandbox_with_undo_from_an_empty_directory(
    browser, own_daemon, unused_data_directory
):
    with open_page(browser, own_daemon(unused_data_directory)) as page:
        assert Controller().list_snapshots() == []
        page.goto(link())
        press(page, "Start a sandbox")
        press(page, "Output", "tab")
        page.get_by_label("Command").fill("touch /made")
        press(page, "Run")
        expect(page.locator(".log")).to_contain_text("Exited with status 0")
        [sb] = Sandbox.list()
        assert sb.files.exists("/made")
        press(page, "History", "tab")
        press(page, "Undo")
        expect(page.locator(".undone")).to_have_count(1)
        assert not sb.files.exists("/made")


def test_any_address_gives_the_page_and_a_phone_can_read_it(page, daemon):
    page.goto(link())
    expect(page.locator(".cards")).to_be_visible()
    for path in ("/", "/ui/#100%"):
        page.goto(daemon.base_url + path)
        page.reload()
        expect(page.locator(".cards")).to_be_visible()
    page.set_viewport_size({"width": 375, "height": 700})
    with Sandbox(checkpoints=True) as sb:
        sb.commands.run("echo a command of some length")
        show(page, sb)
        assert page.locator(".step pre").bounding_box()["width"] > 150
        assert page.evaluate("document.documentElement.scrollWidth") == 375
