package kubelet

import (
	"crypto/sha256"
	_ "crypto/sha512" // A digest parses only if its hash is linked in, and a kubelet has this one.
	"fmt"

	"github.com/distribution/reference"
)

// parseImage reads an image's reference as a kubelet does, and adds the default registry and tag.
func parseImage(image string) (reference.Named, error) {
	named, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return nil, err
	}
	return reference.TagNameOnly(named), nil
}

// fullImage returns the reference that a runtime reports for an image, or image itself if that is invalid.
func fullImage(image string) string {
	named, err := parseImage(image)
	if err != nil {
		return image
	}
	return named.String()
}

func sameImage(a, b string) bool { return a == b || fullImage(a) == fullImage(b) }

// imageID makes up a digest for a valid image, unless its reference has one.
func imageID(image string) string {
	named, _ := parseImage(image)
	if pinned, has := named.(reference.Digested); has {
		return named.Name() + "@" + pinned.Digest().String()
	}
	return fmt.Sprintf("%s@sha256:%x", named.Name(), sha256.Sum256([]byte(named.String())))
}

// invalidImage returns a kubelet's message for an image that does not parse, or "".
func invalidImage(image string) string {
	if _, err := parseImage(image); err != nil {
		return fmt.Sprintf("Failed to apply default image tag %q: couldn't parse image name %[1]q: %v", image, err)
	}
	return ""
}
