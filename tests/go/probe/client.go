package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	applycorev1 "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// trial notes each step's result and error, in words that do not depend on the run.
type trial struct {
	*probe
	order *corev1.ConfigMap
	lines []string
}

func (t *trial) note(step string, err error, values ...any) {
	line := fmt.Sprintln(step+":", values)
	if err != nil {
		line = fmt.Sprintf("%s: %T reason=%q noMatch=%t\n", step, err, apierrors.ReasonForError(err), meta.IsNoMatchError(err))
	}
	t.lines = append(t.lines, line)
}

func (t *trial) key(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: t.order.Namespace, Name: name}
}

func (t *trial) named(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: t.order.Namespace, Name: name}
}

func (p *probe) tryClient(ctx context.Context, order *corev1.ConfigMap) (string, error) {
	t := &trial{probe: p, order: order}
	t.readCache(ctx)
	t.write(ctx)
	t.useOtherForms(ctx)
	err := t.useOtherClients(ctx)
	return strings.Join(t.lines, ""), err
}

func (t *trial) readCache(ctx context.Context) {
	var one corev1.ConfigMap
	t.note("get", t.Get(ctx, t.key("red"), &one), one.Kind)
	one.Data["colour"] = "changed in memory"
	err := t.Get(ctx, t.key("red"), &one)
	t.note("get again", err, one.Data["colour"], one.Kind)
	t.note("get absent", t.Get(ctx, t.key("absent"), &one))
	t.note("get unselected", t.Get(ctx, t.key("unlabelled"), &one))
	t.note("get without a name", t.Get(ctx, t.key(""), &one))
	t.note("get elsewhere", t.Get(ctx, client.ObjectKey{Namespace: "default", Name: "red"}, &one))
	t.note("get live", t.manager.GetAPIReader().Get(ctx, t.key("unlabelled"), &one))
	list := func(step string, options ...client.ListOption) {
		var all corev1.ConfigMapList
		err := t.List(ctx, &all, options...)
		t.note(step, err, len(all.Items), all.Continue)
	}
	list("list")
	list("list some", client.InNamespace(t.order.Namespace), client.Limit(1))
	list("list by label", client.MatchingLabels{"probe": "warm"})
	list("list nothing", client.MatchingLabelsSelector{Selector: labels.Nothing()})
	list("list by index", client.MatchingFields{".data.colour": "red"})
	list("list by empty value", client.MatchingFields{".data.colour": ""})
	list("list by two indexes", client.MatchingFields{".data.colour": "red", ".data.account": ""})
	list("list by no index", client.MatchingFields{"other": "x"})
	list("list elsewhere", client.InNamespace("default"))

	var limits corev1.LimitRange
	t.note("get unwatched", t.Get(ctx, t.key("limits"), &limits))
	t.note("get unwatched and absent", t.Get(ctx, t.key("absent"), &limits))
}

func (t *trial) write(ctx context.Context) {
	quota := &corev1.ResourceQuota{ObjectMeta: t.named("quota")}
	t.note("create dry", t.Create(ctx, quota.DeepCopy(), client.DryRunAll))
	t.note("create", t.Create(ctx, quota))
	t.note("create twice", t.Create(ctx, &corev1.ResourceQuota{ObjectMeta: t.named("quota")}))
	t.note("create invalid", t.Create(ctx, &corev1.ResourceQuota{ObjectMeta: t.named("Not_Valid")}))
	t.note("create forbidden", t.Create(ctx, &corev1.Service{ObjectMeta: t.named("service")}))
	stale := quota.DeepCopy()
	quota.Labels = map[string]string{"a": "1"}
	t.note("update", t.Update(ctx, quota))
	t.note("update stale", t.Update(ctx, stale))
	for _, patch := range []client.Patch{
		client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"labels":{"b":"2"}}}`)),
		client.RawPatch(types.StrategicMergePatchType, []byte(`{"metadata":{"labels":{"c":"3"}}}`)),
		client.RawPatch(types.JSONPatchType, []byte(`[{"op":"remove","path":"/metadata/labels/a"}]`)),
		client.RawPatch(types.ApplyPatchType, []byte("apiVersion: v1\nkind: ResourceQuota\nmetadata: {labels: {d: x}}")),
	} {
		err := t.Patch(ctx, quota, patch, client.FieldOwner("patcher"))
		t.note("patch", err, quota.Labels)
	}
	applied := func() *applycorev1.ResourceQuotaApplyConfiguration {
		return applycorev1.ResourceQuota("quota", quota.Namespace).WithLabels(map[string]string{"d": "y"})
	}
	t.note("apply", t.Apply(ctx, applied(), client.FieldOwner("applier")))
	t.note("apply by force", t.Apply(ctx, applied(), client.FieldOwner("applier"), client.ForceOwnership))
	err := t.Status().Patch(ctx, quota, client.RawPatch(types.MergePatchType, []byte(`{"status":{"used":{"pods":"3"}}}`)))
	t.note("patch status", err, quota.Status.Used.Pods(), quota.Labels)
	t.note("update status", t.Status().Update(ctx, quota))
	otherUID := types.UID("other")
	t.note("delete another", t.Delete(ctx, quota, client.Preconditions{UID: &otherUID}))

	var group sync.WaitGroup
	failures := make([]error, 3)
	for i := range failures {
		group.Go(func() {
			failures[i] = t.Create(context.TODO(), &corev1.ResourceQuota{ObjectMeta: t.named(fmt.Sprint("parallel-", i))})
		})
	}
	group.Wait()
	t.note("create in goroutines", errors.Join(failures...))
}

func (t *trial) useOtherForms(ctx context.Context) {
	loose := &unstructured.Unstructured{}
	loose.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("ConfigMap"))
	err := t.Get(ctx, t.key("red"), loose)
	t.note("get unstructured", err, loose.Object["data"])
	err = t.manager.GetCache().Get(ctx, t.key("red"), loose)
	t.note("get unstructured from the cache", err, loose.Object["data"], loose.GetKind())
	loose.SetGroupVersionKind(schema.GroupVersionKind{Group: "absent.example", Version: "v1", Kind: "Thing"})
	t.note("get an unknown kind", t.Get(ctx, t.key("red"), loose))

	quotas := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ResourceQuotaList"}}
	err = t.manager.GetAPIReader().List(ctx, quotas, client.InNamespace(t.order.Namespace))
	t.note("list metadata", err, len(quotas.Items))
	partial := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ResourceQuota"}, ObjectMeta: t.named("quota")}
	err = t.Patch(ctx, partial, client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"labels":{"e":"5"}}}`)))
	t.note("patch metadata", err, partial.Labels["e"])
	t.note("delete metadata", t.Delete(ctx, partial, client.PropagationPolicy(metav1.DeletePropagationBackground)))
	t.note("delete absent", t.Delete(ctx, partial))
}

func (t *trial) useOtherClients(ctx context.Context) error {
	clientset, err := kubernetes.NewForConfig(t.manager.GetConfig())
	if err != nil {
		return err
	}
	quotas := clientset.CoreV1().ResourceQuotas(t.order.Namespace)
	made, err := quotas.Create(ctx, &corev1.ResourceQuota{ObjectMeta: t.named("typed")}, metav1.CreateOptions{})
	t.note("clientset create", err, made.Name)
	t.note("clientset delete", quotas.Delete(ctx, "typed", metav1.DeleteOptions{}))
	_, err = quotas.Get(ctx, "typed", metav1.GetOptions{})
	t.note("clientset get absent", err)
	version, err := clientset.Discovery().ServerVersion()
	t.note("version", err, version)
	groups, err := clientset.Discovery().ServerGroups()
	t.note("groups", err, groups != nil && groups.Groups[1].Name != "")
	_, err = clientset.Discovery().ServerResourcesForGroupVersion("absent.example/v1")
	t.note("resources of an absent group", err)
	kind, err := t.RESTMapper().KindFor(schema.GroupVersionResource{Group: "apps", Resource: "deployments"})
	t.note("kind for a resource", err, kind)

	loose := dynamic.NewForConfigOrDie(t.manager.GetConfig()).Resource(corev1.SchemeGroupVersion.WithResource("resourcequotas"))
	page, err := loose.Namespace(t.order.Namespace).List(ctx, metav1.ListOptions{Limit: 2})
	t.note("dynamic list", err, page != nil && len(page.Items) == 2 && page.GetContinue() != "")
	t.note("delete all", t.DeleteAllOf(ctx, &corev1.ResourceQuota{}, client.InNamespace(t.order.Namespace)))
	return nil
}
