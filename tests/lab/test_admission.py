"""The probes in a cluster whose admission policy restricts images."""

from lab.api import ApiError
from lab.process import wait_for
from tests.lab.support import run_expecting_success

GROUP = "admissionregistration.k8s.io/v1"
CONTAINERS = "(has(object.spec.template) ? object.spec.template.spec : object.spec).containers"
POLICY = {
    "apiVersion": GROUP,
    "kind": "ValidatingAdmissionPolicy",
    "metadata": {"name": "images"},
    "spec": {
        "matchConstraints": {
            "resourceRules": [
                {
                    "apiGroups": ["", "batch"],
                    "apiVersions": ["v1"],
                    "operations": ["CREATE", "UPDATE"],
                    "resources": ["pods", "jobs"],
                }
            ]
        },
        "validations": [
            {"expression": f"{CONTAINERS}.all(c, {condition})", "message": message}
            for condition, message in (
                ("c.image.startsWith('quay.io/cilium/')", "registry not allowed"),
                ("c.image.contains(':') && !c.image.endsWith(':latest')", "tag missing or latest"),
            )
        ],
    },
}
BINDING = {
    "apiVersion": GROUP,
    "kind": "ValidatingAdmissionPolicyBinding",
    "metadata": {"name": "images"},
    "spec": {"policyName": "images", "validationActions": ["Deny"]},
}


def is_job_denied(lab, image):
    template = {"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": image}]}}
    job = {"metadata": {"name": "sample"}, "spec": {"template": template}}
    try:
        lab.cluster.request("POST", "/apis/batch/v1/namespaces/default/jobs?dryRun=All", job)
    except ApiError as error:
        return "ValidatingAdmissionPolicy" in str(error)
    return False


def test_probes_run_when_admission_allows_only_tagged_images_of_one_registry(lab):
    lab.cluster.apply(POLICY)
    lab.cluster.apply(BINDING)
    try:
        wait_for(lambda: is_job_denied(lab, "unused"))
        assert is_job_denied(lab, "quay.io/cilium/cilium:latest")
        mark = lab.cluster.mark()
        output = run_expecting_success(lab)
        assert "traffic flows" in output
        assert "ValidatingAdmissionPolicy" not in output
        assert {write.code for write in lab.cluster.writes(since=mark) if write.resource == "jobs"} <= {
            200,
            201,
        }
        assert any(write.resource == "pods" and write.code == 201 for write in lab.cluster.writes(since=mark))
    finally:
        lab.cluster.delete(lab.cluster.path(BINDING))
        wait_for(lambda: not is_job_denied(lab, "unused"))
