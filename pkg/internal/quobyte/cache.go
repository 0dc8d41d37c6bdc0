package quobyte

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
)

// Cache answers monitors' questions from informers on the cluster's pods and volumes.
type Cache struct {
	driver     string
	pods       *pods.Informer
	volumes    cache.Store
	controller cache.Controller
}

type storedVolume struct {
	metav1.ObjectMeta
	ours bool
}

// NewCache returns a cache, which answers 503 until Run has filled it.
func NewCache(client rest.Interface, driver string) *Cache {
	c := &Cache{driver: driver, pods: pods.Everywhere(client)}
	c.volumes, c.controller = cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client, "persistentvolumes", metav1.NamespaceAll, fields.Everything()),
		ObjectType:    &corev1.PersistentVolume{},
		Handler:       cache.ResourceEventHandlerFuncs{},
		Transform: func(object any) (any, error) {
			volume, ok := object.(*corev1.PersistentVolume)
			if !ok {
				return object, nil
			}
			return &storedVolume{metav1.ObjectMeta{Name: volume.Name}, volume.Spec.CSI != nil && volume.Spec.CSI.Driver == driver}, nil
		},
	})
	return c
}

// Run follows the API server until ctx ends.
func (c *Cache) Run(ctx context.Context) {
	var informers sync.WaitGroup
	informers.Go(func() { c.pods.Run(ctx) })
	c.controller.RunWithContext(ctx)
	informers.Wait()
}

// Handler answers monitors.
func (c *Cache) Handler() http.Handler { return largeOnesInTurn(http.HandlerFunc(c.answer)) }

func (c *Cache) answer(w http.ResponseWriter, r *http.Request) {
	question, status, err := readRequest(w, r, c.driver)
	if err == nil && (!c.pods.Synced() || !c.controller.HasSynced()) {
		status, err = http.StatusServiceUnavailable, errors.New("the cache has not synced yet")
	}
	if err != nil {
		http.Error(w, err.Error(), status)
		return
	}
	answer := response{Pods: []resolvedPod{}}
	listed := map[fault.PodUID]bool{}
	for _, mount := range question.StaleMounts {
		if pod := c.pods.Get(mount.Pod); pod != nil && !listed[mount.Pod] && slices.ContainsFunc(mount.Volumes, c.ours) {
			listed[mount.Pod] = true
			answer.Pods = append(answer.Pods, encodePod(pod))
		}
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(answer)
}

func (c *Cache) ours(name string) bool {
	object, _, _ := c.volumes.GetByKey(name)
	volume, ok := object.(*storedVolume)
	return ok && volume.ours
}

func readRequest(w http.ResponseWriter, r *http.Request, driver string) (question request, status int, err error) {
	if r.Method != http.MethodPost {
		w.Header().Set("Allow", http.MethodPost)
		return question, http.StatusMethodNotAllowed, errors.New("only POST is served")
	}
	if media, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); media != "application/json" {
		return question, http.StatusBadRequest, errors.New("the content type must be application/json")
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return question, http.StatusRequestEntityTooLarge, errors.New("the body is larger than 1 MiB")
	}
	if bytes.Count(body, []byte(",")) > maxValues {
		return question, http.StatusRequestEntityTooLarge, fmt.Errorf("the body has more than %d values", maxValues)
	}
	if err == nil {
		err = json.Unmarshal(body, &question)
	}
	if err != nil {
		return question, http.StatusBadRequest, fmt.Errorf("bad request body: %w", err)
	}
	if question.Driver != driver {
		return question, http.StatusBadRequest, fmt.Errorf("this cache serves driver %q, not %.100q", driver, question.Driver)
	}
	return question, http.StatusOK, nil
}
