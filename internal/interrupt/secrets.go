package interrupt

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/kcmenv/envtest-kcm/internal/track"
)

// noteSecret remembers the values that a write sends. They may be copied elsewhere even if they are never stored, or not for long.
func (s *search) noteSecret(body []byte) {
	var secret corev1.Secret
	if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, &secret); err == nil {
		s.secrets.Note(&secret)
	}
}

// noteSecrets remembers the values that are stored in a namespace, or in all for "".
func (s *search) noteSecrets(ctx context.Context, namespace string) error {
	list, err := s.subject().Client.CoreV1().Secrets(namespace).List(ctx, track.FromCache())
	if err != nil {
		return fmt.Errorf("list the Secrets, whose values must not be printed: %w", err)
	}
	for _, secret := range list.Items {
		s.secrets.Note(&secret)
	}
	return nil
}
