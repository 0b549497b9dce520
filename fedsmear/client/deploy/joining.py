"""Making a lab's folder from its data, and joining a federation. Nothing here asks or prints."""

from collections.abc import Sequence
from pathlib import Path

from fedsmear.client.deploy.home import LabHome, LabSettings
from fedsmear.client.deploy.indexing import floor_warnings, open_data, refresh_index
from fedsmear.configs import compose
from fedsmear.configs.validation import validated
from fedsmear.data.decoding import refuse_unreadable
from fedsmear.data.inventory import Inventory
from fedsmear.data.npz import ArrayImage
from fedsmear.data.own_split import own_splits
from fedsmear.data.sources import list_either
from fedsmear.errors import UserError
from fedsmear.folders import check_unused
from fedsmear.protocol.cards import FederationFile


def check_new_lab(home: LabHome, overrides: Sequence[str]) -> None:
    """Refuses a folder that is in use, and settings other than `data.*`."""
    check_unused(home.folder)
    if unused := [word for word in overrides if not word.startswith("data.")]:
        raise UserError(f"`lab init` takes data.* settings only, not {unused[0]}. The rest is in the policy file.")


def create_lab(home: LabHome, name: str, data: Path, overrides: Sequence[str], require_dp: bool) -> Inventory:
    """Opens every image, then makes the lab's keys, policy and index. Returns what the data holds."""
    check_new_lab(home, overrides)
    chosen = compose.settings(f"data.root={data}", *overrides)
    settings = validated(LabSettings, {"name": name, "data": chosen.data, "policy": {"require_dp": require_dp}})
    listing = list_either(settings.data)
    if home.folder.is_relative_to(listing.root) and not isinstance(listing.records[0].path, ArrayImage):
        raise UserError(f"{home.folder} lies in the image folder, which is never written to. Give another --home.")
    opened = open_data(listing, {})
    refuse_unreadable(opened.unreadable)
    inventory = opened.inventory()
    own_splits(inventory.records, inventory.groups)  # stops at a patient who is on two sides
    if require_dp:
        inventory.check_no_shared_images()
    home.create(settings, lambda draft: refresh_index(draft, opened))
    return inventory


def join(home: LabHome, federation: FederationFile, fingerprint: str) -> None:
    """Pins a federation, if it has the fingerprint that the coordinator gave by phone."""
    federation.check_fingerprint(fingerprint)
    home.join(federation)


def data_warnings(home: LabHome) -> list[str]:
    """Why the lab could not train as it is: its data needs mending, or is too small for its policy's floor."""
    try:
        return floor_warnings(home, list_either(home.settings().data).records)
    except UserError as error:
        return [f"Its data needs mending: {error}"]
