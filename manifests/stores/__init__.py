"""Lists the stores that weights can be read from. A new store is a file here and a row below."""

from manifests.stores.azure import AzureUri
from manifests.stores.folders import ClaimUri, FolderUri
from manifests.stores.gcs import GcsUri
from manifests.stores.hub import HubUri
from manifests.stores.image import ImageUri
from manifests.stores.s3 import S3Uri
from manifests.stores.store import StoreUri
from manifests.stores.web import WebUri

# A pod gets the stores' variables in this order, which enters the revision hash.
STORES: tuple[type[StoreUri], ...] = (
    S3Uri,
    HubUri,
    ImageUri,
    GcsUri,
    AzureUri,
    WebUri,
    ClaimUri,
    FolderUri,
)
