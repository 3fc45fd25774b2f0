#!/usr/bin/env bash
# Builds Go operators for the tests, each as a component and natively, into target/go.
# Arguments: the host binary, then any of shop, probe, jobset, kuberay and oldest.
set -euo pipefail

host=$(realpath "$1")
shift
cd "$(dirname "${BASH_SOURCE[0]}")"
here=$PWD
out=$(dirname "$(dirname "$host")")/go
mkdir -p "$out"

# Replaces the TODO comment that has $2 in the file $1 with the lines in $3.
fill_in() {
    grep -q "TODO(user): $2" "$1" || { echo "$1 has no place for: $2" >&2 && return 1; }
    BODY=$3 awk -v mark="TODO(user): $2" 'index($0, mark) { $0 = ENVIRON["BODY"] } 1' "$1" >"$1.new"
    mv "$1.new" "$1"
}

# What an author does: scaffold, fill in the bodies, and make the manifests.
prepare_shop() {
    export GOBIN=$out/bin PATH=$out/bin:$PATH
    go install sigs.k8s.io/kubebuilder/v4@v4.16.0
    go install sigs.k8s.io/controller-tools/cmd/controller-gen@v0.22.0
    local order=(--group shop --kind Order --make=false)
    {
        kubebuilder init --project-name shop --domain example.com --repo example.com/shop --skip-go-version-check
        kubebuilder create api "${order[@]}" --version v1 --resource --controller
        kubebuilder create api "${order[@]}" --version v2 --resource --controller=false
        kubebuilder create webhook "${order[@]}" --version v1 --defaulting --programmatic-validation --conversion --spoke v2
    } >"$out/scaffold.log" 2>&1 || { cat "$out/scaffold.log" >&2 && return 1; }

    fill_in internal/controller/order_controller.go 'your logic here' '
	var order shopv1.Order
	if err := r.Get(ctx, req.NamespacedName, &order); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if order.Labels["again"] != "" {
		return ctrl.Result{RequeueAfter: 1}, nil
	}
	if order.Annotations["packed"] == "" {
		order.Annotations = map[string]string{"packed": "yes"}
		return ctrl.Result{}, r.Update(ctx, &order)
	}'
    local webhook=internal/webhook/v1/order_webhook.go
    sed -i.old 's/^\t"context"$/&; "errors"/' "$webhook" && rm "$webhook.old"
    fill_in "$webhook" 'fill in your defaulting logic' '
	if obj.Spec.Foo == nil {
		obj.Spec.Foo = new("apples")
	}'
    fill_in "$webhook" 'fill in your validation logic upon object creation' '
	if *obj.Spec.Foo == "moon" {
		return admission.Warnings{"try apples"}, errors.New("the moon is not for sale")
	}'
    fill_in api/v2/order_conversion.go 'Implement conversion logic from v2 to v1' 'dst.Spec.Foo = new((*src.Spec.Foo)[3:])'
    fill_in api/v2/order_conversion.go 'Implement conversion logic from v1 to v2' 'dst.Spec.Foo = new("v2:" + *src.Spec.Foo)'
    controller-gen object paths=./...
    controller-gen rbac:roleName=manager-role crd webhook paths=./... output:crd:artifacts:config=config/crd/bases
}

# Arguments: our folder with a main, and the module whose manifests it runs with.
prepare_import() {
    cp "$here/$1"/* .
    go mod download "$2"
    cp -R "$(go list -m -f '{{.Dir}}' "$2")/config" .
    chmod -R u+w config
}

checksums() { find . -type f -exec cksum {} + | sort; }

for name in "$@"; do
    # Outside the repository, as a user's project is.
    project=$(mktemp -d)
    trap 'rm -rf "$project"' EXIT
    cd "$project"
    main=. flags=()
    case $name in
    shop)
        prepare_shop
        main=./cmd
        ;;
    probe) cp -R "$here/probe/." . && flags=(--leave-out sockets) ;;
    jobset) prepare_import jobset sigs.k8s.io/jobset && flags=(--leave-out cert-controller) ;;
    kuberay) prepare_import kuberay github.com/ray-project/kuberay/ray-operator ;;
    oldest)
        cp -R "$here/probe/." . && flags=(--leave-out sockets)
        rm go.mod go.sum
        go mod init example.com/probe
        go get sigs.k8s.io/controller-runtime@v0.23.3
        go mod tidy
        ;;
    *) echo "there is no operator $name" >&2 && exit 2 ;;
    esac
    before=$(checksums)
    "$host" build --output "$out/$name.wasm" "${flags[@]}"
    [[ $(checksums) == "$before" ]] || { echo "the build has changed the project $name" >&2 && exit 1; }
    go build -trimpath -buildvcs=false -o "$out/$name" "$main"
    # A compile during a test would take longer than tests wait.
    "$host" compile --component "$out/$name.wasm" --cache-dir "$out/$name-cache"
    rm -rf "$out/$name-config"
    cp -R config "$out/$name-config"
    cd "$here"
    rm -rf "$project"
done
