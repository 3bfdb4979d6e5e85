package kube

import (
	"fmt"
	"net/http"
	"os"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// WriteConfig writes a kubeconfig file that only this user can read.
func WriteConfig(path string, config *rest.Config) error {
	content, err := EncodeConfigs(map[string]*rest.Config{UserAgent: config}, UserAgent)
	if err != nil {
		return err
	}
	return os.WriteFile(path, content, 0o600)
}

// EncodeConfigs returns a self-contained kubeconfig with a context for each config,
// named by its key.
func EncodeConfigs(configs map[string]*rest.Config, current string) ([]byte, error) {
	file := clientcmdapi.NewConfig()
	file.CurrentContext = current
	for name, config := range configs {
		config = rest.CopyConfig(config)
		if err := rest.LoadTLSFiles(config); err != nil {
			return nil, fmt.Errorf("read the certificates of %q: %w", name, err)
		}
		server, _, err := rest.DefaultServerUrlFor(config)
		if err != nil {
			return nil, err
		}
		if server.Path == "/" {
			server.Path = ""
		}
		file.Clusters[name] = &clientcmdapi.Cluster{
			Server:                   server.String(),
			TLSServerName:            config.ServerName,
			InsecureSkipTLSVerify:    config.Insecure,
			CertificateAuthorityData: config.CAData,
		}
		if config.Proxy != nil {
			if proxy, err := config.Proxy(&http.Request{URL: server}); err == nil && proxy != nil {
				file.Clusters[name].ProxyURL = proxy.String()
			}
		}
		file.AuthInfos[name] = &clientcmdapi.AuthInfo{
			ClientCertificateData: config.CertData,
			ClientKeyData:         config.KeyData,
			Token:                 config.BearerToken,
			TokenFile:             config.BearerTokenFile,
			Username:              config.Username,
			Password:              config.Password,
			Impersonate:           config.Impersonate.UserName,
			ImpersonateUID:        config.Impersonate.UID,
			ImpersonateGroups:     config.Impersonate.Groups,
			ImpersonateUserExtra:  config.Impersonate.Extra,
			AuthProvider:          config.AuthProvider,
			Exec:                  config.ExecProvider,
		}
		file.Contexts[name] = &clientcmdapi.Context{Cluster: name, AuthInfo: name}
	}
	return clientcmd.Write(*file)
}
