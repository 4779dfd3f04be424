"""The registry of drivers, by protocol."""

from ckptsurgeon.storage.remote.driver import Driver, get_protocols, validate_protocol_installed
from ckptsurgeon.storage.remote.http_driver import HttpDriver
from ckptsurgeon.storage.remote.object_stores import GoogleStorageDriver, S3Driver
from ckptsurgeon.storage.remote.request_errors import wrap_request_errors

_DRIVERS: dict[str, type[Driver]] = {
    "s3": S3Driver,
    "s3a": S3Driver,
    "gs": GoogleStorageDriver,
    "gcs": GoogleStorageDriver,
    "http": HttpDriver,
    "https": HttpDriver,
}


def create_driver(address: str) -> Driver:
    protocols = get_protocols(address)
    with wrap_request_errors("open", address, Driver.error_hint):
        for protocol in protocols:
            validate_protocol_installed(protocol, address)
        options = {protocol: _DRIVERS.get(protocol, Driver).get_file_system_options(protocol) for protocol in protocols}
        driver_class = _DRIVERS.get(protocols[0], Driver)
        return driver_class(address, options)
