"""The bundles that every process appends its certificates to."""

from datetime import UTC, datetime, timedelta

from cryptography import x509

from moorage.adapters.tls.certificates import MAX_BUNDLE_ENTRIES, Identity, bundle_with

NOW, DAY = datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=1)


def issued(at=NOW):
    return Identity.issue(frozenset({"localhost", "::1"}), at, DAY).certificate


def test_expired_and_broken_entries_go_and_those_of_others_stay():
    expired, other, ours = issued(NOW - 2 * DAY), issued(), issued()
    broken = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    bundle = bundle_with(broken + bundle_with(b"", [expired, other], NOW), [ours], NOW)
    assert x509.load_pem_x509_certificates(bundle) == [other, ours]
    assert [bundle_with(bundle, [each], NOW) for each in (other, ours)] == [None, None]


def test_a_process_that_keeps_restarting_neither_fills_the_bundle_nor_pushes_out_a_living_one():
    living = issued()
    bundle = bundle_with(b"", [living], NOW)
    for _ in range(3 * MAX_BUNDLE_ENTRIES):
        bundle = bundle_with(bundle, [issued()], NOW)
        assert living in x509.load_pem_x509_certificates(bundle)
        bundle = bundle_with(bundle, [living], NOW) or bundle
    assert len(x509.load_pem_x509_certificates(bundle)) == MAX_BUNDLE_ENTRIES
