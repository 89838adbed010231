"""Keeping a device's models up to date, for as long as the process lives."""

from __future__ import annotations

import datetime
import logging
import math
import random
import time
from dataclasses import fields, replace
from typing import NoReturn, Optional

from slimcast_client.agent.config import Config, ModelConfig, Window
from slimcast_client.agent.report import DeviceReport
from slimcast_client.device import Device
from slimcast_client.errors import LinkError, OnSwitchError, PortalError, SettingError
from slimcast_client.frames import checker_on
from slimcast_client.install.channel import Subscription
from slimcast_client.install.health import HealthCheck
from slimcast_client.install.on_switch import OnSwitch
from slimcast_client.install.state import Failure
from slimcast_client.install.targets import stated_targets
from slimcast_client.install.updater import Updater
from slimcast_client.stores import Link, open_store
from slimcast_client.stores.layout import report_key
from slimcast_client.system.disk import make_folder
from slimcast_client.system.identity import device_identity
from slimcast_client.system.keyfiles import read_secrets
from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.records import title

JITTER = 0.25  # of the interval, either way
MAX_START_DELAY = 30  # seconds over which a site that regains power spreads its first polls
RETRY_WAITS = (3, 9, 27, 81)  # intervals, after a release's first failure, its second, and so on
VERIFY_INTERVAL = 6 * 3600  # seconds between hashings of the active model

log = logging.getLogger(__name__)


class Agent:
    """A mistake in the configuration is raised on construction. No later failure stops it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = Device(config.dir)
        self.id = device_identity(config.device_id)
        if config.report and self.id is None:
            raise SettingError(
                "This device has no readable serial number to report under; set `device_id`."
            )
        settings = {field.name: getattr(config, field.name) for field in fields(Link)}
        self.link = Link(**settings).with_environment()
        self.secrets = read_secrets(config.secrets)
        self.store = open_store(config.store, self.link)
        self.report_store = self.store
        if config.report_store:  # for S3 a `ca` replaces the public ones, so this has its own
            self.report_store = open_store(config.report_store, replace(self.link, ca=None))
        self.window = Window.parse(config.window) if config.window else None
        self._watches = [_Watch(self, model) for model in config.models]

    def run(self) -> NoReturn:
        """Poll for ever. It is safe to interrupt this anywhere."""
        interval = self.config.interval
        log.info("Following %s as %s.", self.store, self.id or "a device with no id")
        time.sleep(random.uniform(0, min(interval, MAX_START_DELAY)))
        while True:
            self.poll()
            time.sleep(interval * random.uniform(1 - JITTER, 1 + JITTER))

    def poll(self) -> None:
        """One round: update each model, and report on it."""
        for watch in self._watches:
            watch.update()
            watch.report()


class _Watch:
    """One model's share of the agent."""

    def __init__(self, agent: Agent, model: ModelConfig) -> None:
        self._agent, self._name = agent, model.name
        config, folder = agent.config, agent.device.folder(model.name)
        subscription = Subscription(
            agent.store,
            model.name,
            model.channel,
            trust=config.trust,
            root=config.root,
            link=agent.link,
        )
        health = HealthCheck(model.health, model.health_timeout) if model.health else None
        self._updater = Updater(
            folder,
            subscription,
            agent.id,
            model.runtime,
            health,
            allowed=self._allowed,
            secrets=agent.secrets,
            on_switch=OnSwitch(model.on_switch, model.on_switch_timeout),
            targets=stated_targets(model.target or config.target),
            on_frames=checker_on(config.frames if model.frames is None else model.frames),
        )
        make_folder(agent.device.directory)
        self._error: Optional[str] = None
        self._cause: type = Exception
        self._in_rollout = self._channel_has_rollout = False
        self._sent: Optional[DeviceReport] = None
        self._verified_at = self._failed_at = self._sent_at = -math.inf

    def update(self) -> None:
        verify = time.monotonic() - self._verified_at >= VERIFY_INTERVAL
        if verify:
            self._verified_at = time.monotonic()
            self._updater.subscription.forget()  # in case a server's tags ever miss a change
        try:
            update = self._updater.update(verify=verify)
        except (SlimcastError, OSError, MemoryError) as error:
            text = str(error) or "Memory ran out."
            if text != self._error:
                log.error("%s: %s", self._name, text)
            self._error, self._cause = text, type(error)
            if not isinstance(error, OnSwitchError):  # or it would put off the next try for ever
                self._failed_at = time.monotonic()
            return
        self._error, self._cause = None, Exception
        self._in_rollout, self._channel_has_rollout = update.in_rollout, update.channel_has_rollout
        if update.outcome == "installed":
            log.info("%s is now release %s.", self._name, title(update.release or "", update.label))
        if update.frame_check:
            log.info("The check of %s on its frames: %s.", self._name, update.frame_check)

    def report(self) -> None:
        """Send a report when it has changed, and now and then to show that the device lives.

        In a rollout that is at every poll, since `rollout --watch` waits to hear it again. A
        device that stays behind then sends its new figures too, to be compared with.
        """
        agent = self._agent
        if not agent.config.report or agent.id is None:
            return
        try:
            begun = self._updater.folder.path.is_dir()
            status = agent.device.status(self._name, verify=False) if begun else None
            link_trouble = issubclass(self._cause, (LinkError, PortalError))
            report = DeviceReport.of(status, self._error, link_trouble)
            if begun and (secret := self._updater.folder.state().secret):
                report = report.concealed(self._cause, secret, agent.secrets)
            due = time.monotonic() - self._sent_at >= agent.config.report_interval
            if due or self._in_rollout or self._is_news(report):
                key = report_key(agent.id, self._name)
                agent.report_store.write(key, report.encoded())
                self._sent, self._sent_at = report, time.monotonic()
        except (SlimcastError, OSError, MemoryError) as error:
            log.warning("The report on %s was not sent. %s", self._name, error)

    def _is_news(self, report: DeviceReport) -> bool:
        sent = self._sent
        if sent is None or report.without_figures() != sent.without_figures():
            return True
        return self._channel_has_rollout and _calls(report) != _calls(sent)

    def _allowed(self, failure: Optional[Failure], urgent: bool) -> bool:
        """Tries after a passing failure are spread out, to give its cause time to pass.

        Replacing a withdrawn release is `urgent`, and does not wait for the window.
        """
        if failure:
            rest = (
                self._agent.config.interval * RETRY_WAITS[min(failure.tries, len(RETRY_WAITS)) - 1]
            )
            if time.monotonic() - self._failed_at < rest:
                return False
        window = self._agent.window
        return urgent or window is None or window.contains(datetime.datetime.now().time())


def _calls(report: DeviceReport) -> int:
    return sum(each.total.calls for each in report.figures.parts.values()) if report.figures else 0
